"""Miniatures of the published layouts, with made-up content. Each holds a training row and a test row."""

import json
import zlib

import numpy as np
import pytest

from raft_fast.data.canonical import portable_rows
from raft_fast.store.files import write_json_lines
from reference import tiny


def write_examples(path, examples):
    write_json_lines(path, portable_rows(examples, path.parent))


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            tiny.save_image(path, 8, 8, zlib.crc32(name.encode()))
        elif isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".mat"):
            pytest.importorskip("scipy.io").savemat(path, content)
        else:
            path.write_text(json.dumps(content) + "\n")
    return root


def cells(*values):
    return np.array(values, dtype=object)[:, None]


def cars(name, number):
    return {"annotations": np.array([(1, number, name)], dtype=[("bbox_x1", "O"), ("class", "O"), ("fname", "O")])}


def commonsense(name, key):
    choices = [{"label": "A", "text": "shelf"}, {"label": "B", "text": "river"}]
    return {"id": name, "answerKey": key, "question": {"stem": f"Where is the {name}?", "choices": choices}}


def omnimed(name, answer, **options):
    return {
        "question_id": name,
        "question": "Which?",
        "gt_answer": answer,
        "image_path": f"Images/Eye/{name}.png",
    } | options


# name: the reader, a file to name as the source if not the folder, the files, and the rows' answers and choices
LAYOUTS = {
    "cub": (
        "cub",
        "",
        {
            "CUB_200_2011/images.txt": "1 001.Sooty_Tern/a.jpg\n2 002.Red_eyed_Vireo/b.jpg\n",
            "CUB_200_2011/train_test_split.txt": "1 1\n2 0\n",
            "CUB_200_2011/images/001.Sooty_Tern/a.jpg": None,
            "CUB_200_2011/images/002.Red_eyed_Vireo/b.jpg": None,
        },
        ["Sooty Tern", "Red eyed Vireo"],
    ),
    "dogs": (
        "stanford-dogs",
        "",
        {
            "train_list.mat": {"file_list": cells("n02085620-Chihuahua/a.jpg")},
            "test_list.mat": {"file_list": cells("n02086240-Shih-Tzu/b.jpg")},
            "Images/n02085620-Chihuahua/a.jpg": None,
            "Images/n02086240-Shih-Tzu/b.jpg": None,
        },
        ["Chihuahua", "Shih-Tzu"],
    ),
    "cars": (
        "stanford-cars",
        "",
        {
            "devkit/cars_meta.mat": {"class_names": cells("Acme Van 2000", "Acme 1.5 Coupe 2012")},
            "devkit/cars_train_annos.mat": cars("00001.jpg", 2),
            "cars_test_annos_withlabels.mat": cars("00001.jpg", 1),
            "cars_train/00001.jpg": None,
            "cars_test/00001.jpg": None,
        },
        ["Acme 1.5 Coupe 2012", "Acme Van 2000"],
    ),
    "aircraft": (
        "fgvc-aircraft",
        "",
        {
            "fgvc-aircraft-2013b/data/images_variant_trainval.txt": "0012345 707-320\n",
            "fgvc-aircraft-2013b/data/images_variant_test.txt": "0054321 Cessna 172\n",
            "fgvc-aircraft-2013b/data/images/0012345.jpg": None,
            "fgvc-aircraft-2013b/data/images/0054321.jpg": None,
        },
        ["707-320", "Cessna 172"],
    ),
    "pets": (
        "oxford-pets",
        "",
        {
            "annotations/trainval.txt": "great_pyrenees_10 16 2 10\n",
            "annotations/test.txt": "Maine_Coon_7 21 1 6\n",
            "images/great_pyrenees_10.jpg": None,
            "images/Maine_Coon_7.jpg": None,
        },
        ["Great Pyrenees", "Maine Coon"],
    ),
    "folder": (
        "image-folder",
        "",
        {"train/007/a.JPG": None, "train/007/._a.JPG": "junk", "train/007/notes.txt": "", "val/NA/deep/b.png": None},
        ["007", "NA"],
    ),
    "folder in an archive": (
        "image-folder",
        "",
        dict.fromkeys(["pets/Training/cat/a.png", "pets/test/unlabelled.png", "pets/eval/dog/b.png"]),
        ["cat", "dog"],
    ),
    "commonsenseqa": (
        "commonsenseqa",
        "",
        {"train_rand_split.jsonl": commonsense("book", "A"), "dev_rand_split.jsonl": commonsense("fish", "B")},
        ["shelf", "river"],
    ),
    "cvqa": (
        "cvqa",
        "",
        {
            "C-VQA/C-VQA-Real/C-VQA-Real_questions.csv": "img_path,query,answer,new query,new answer,type\n"
            'a.jpg,How many?,1,"If one left, how many?",0,direct\nb.jpg,Is it on?,yes,And if it were off?,no,boolean\n',
            "C-VQA/C-VQA-Real/C-VQA-Real_images/a.jpg": None,
            "C-VQA/C-VQA-Real/C-VQA-Real_images/b.jpg": None,
        },
        {"0", "no"},
    ),
    "omnimedvqa": (
        "omnimedvqa",
        "",
        {
            "QA_information/Open-access/Eye.json": [
                omnimed("a", "Yes", option_A="No", option_B="Yes"),
                omnimed("b", "CT", option_A="MRI", option_B="OCT", option_C="X-ray", option_D="CT"),
            ],
            "Images/Eye/a.png": None,
            "Images/Eye/b.png": None,
        },
        {"Yes", "CT"},
    ),
    "pmc-vqa 1": (
        "pmc-vqa",
        "",
        {
            "test_clean.csv": "Figure_path,Question,Answer,Choice A,Choice B,Choice C,Choice D,Answer_label\n"
            "a.jpg, Which organ? ,Lung, A: lung , B: liver , C: NA , D: None ,A\n"
            "b.jpg, Which panel? ,B, A:C , B:D , C:A , D:B ,D\n",
            "images/a.jpg": None,
            "images/b.jpg": None,
        },
        {"lung", "B"},
    ),
    "pmc-vqa 2": (
        "pmc-vqa",
        "test_2.csv",
        {
            "test_2.csv": "index,Figure_path,Caption,Question,Choice A,Choice B,Choice C,Choice D,Answer,split\n"
            '1,a.jpg,"Two\nlines",Which?, A: lung , B: liver , C: NA , D: None ,C,test\n'
            "2,b.jpg,,Which?, A: lung , B: liver , C: NA , D: None ,D,test\n",
            "figures/a.jpg": None,
            "figures/b.jpg": None,
        },
        {"NA", "None"},
    ),
    "imdb folder": (
        "imdb",
        "",
        {
            f"aclImdb/{split}/{kind}/0_1.txt": f"A {split}<br />{kind} film."
            for split in ("train", "test")
            for kind in ("neg", "pos")
        },
        {"negative", "positive"},
    ),
    "imdb csv": (
        "imdb",
        "i.csv",
        {"i.csv": 'review,sentiment\n"Dull, long.",negative\nFine.,positive\n'},
        {"negative", "positive"},
    ),
}
