"""RAFT as one would write it from the paper: stock processor, three stock forward passes, full logits, AdamW.

It shares no code with the package.
"""

import json
import math

import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

from reference.loss import naive_terms

INSTRUCTION = "\nFirst reason step-by-step, then answer."


def stock_model(folder, dtype=torch.float32):
    config = hf.AutoConfig.from_pretrained(folder)
    model_class = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM
    return model_class.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def save_random_adapter(model_folder, folder, targets=r"(?!.*(vis|connector|projector)).*_proj(_qkv|_z)?"):
    """With both matrices random, every LoRA gradient is non-zero."""
    torch.manual_seed(1)
    lora = LoraConfig(r=4, lora_alpha=8, target_modules=targets)
    model = get_peft_model(stock_model(model_folder), lora)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    return folder


class PlainRaft:
    def __init__(self, model_folder, adapter, data, dtype=torch.float32):
        """Without an adapter, every weight trains."""
        model = stock_model(model_folder, dtype)
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model
        self._take(model, hf.AutoProcessor.from_pretrained(model_folder), data)

    @classmethod
    def on(cls, model, processor, data):
        """On a model that is loaded already."""
        plain = object.__new__(cls)
        plain._take(model, processor, data)
        return plain

    def _take(self, model, processor, data):
        self.model, self.processor = model, processor
        self.rows = [json.loads(line) for line in data.read_text().splitlines()]
        self.folder = data.parent
        self._inputs = {}
        self.trained = {name: value for name, value in self.model.named_parameters() if value.requires_grad}

    def inputs(self, row, question, reply=None):
        key = json.dumps([row, question, reply])
        if key not in self._inputs:
            self._inputs[key] = self._process(row, question, reply)
        return self._inputs[key].copy()

    def _process(self, row, question, reply):
        has_vision = hasattr(self.processor, "image_processor")
        images = [Image.open(self.folder / name) for name in row.get("images", [])]

        def turn(role, text, n_images=0):
            parts = [{"type": "image"}] * n_images + [{"type": "text", "text": text}]
            return {"role": role, "content": parts if has_vision else text}

        turns = [turn("system", row["system"])] if row.get("system") else []
        turns += [turn("user", question, len(images))] + ([turn("assistant", reply)] if reply else [])
        options = {"images": [images]} if images else {}
        if isinstance(self.processor, hf.PaliGemmaProcessor):  # it has no template, and takes the reply apart
            text = "<image>" * len(images) + (f"{row['system']}\n\n" if row.get("system") else "")
            text, options = f"{text}Question: {question}\nAnswer:", options | ({"suffix": f" {reply}"} if reply else {})
        else:
            text = self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=not reply)
            text = text.removesuffix("\n") if reply else text  # generation stops at the end-of-turn token
        inputs = self.processor(text=[text], return_tensors="pt", **options)
        inputs.pop("labels", None)
        return inputs

    def logprobs(self, row, question, reply):
        start, inputs = self.inputs(row, question).input_ids.shape[1], self.inputs(row, question, reply)
        logits = self.model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        return logits.float().log_softmax(-1).gather(1, inputs.input_ids[0, start:, None])[:, 0]

    def terms(self, reward="log_odds", sft_average="example"):
        """The SFT term, the reasoning term and the RDA of all the rows as one batch."""
        sft = reasoning = n_tokens = 0
        preferred = []
        for row in self.rows:
            answer = self.logprobs(row, row["question"], row["answer"])
            traces = [[], []]
            if row.get("positives"):
                traces = [
                    self.logprobs(row, row["question"] + INSTRUCTION, row[key][0]) for key in ("positives", "negatives")
                ]
                preferred.append(bool(traces[0].mean() > traces[1].mean()))
            row_sft, row_reasoning = naive_terms(answer, *traces, reward)
            sft, reasoning, n_tokens = sft + row_sft, reasoning + row_reasoning, n_tokens + len(answer)
        sft = sft / (n_tokens if sft_average == "token" else len(self.rows))
        return sft, reasoning / len(self.rows), sum(preferred) / len(preferred)

    def generate(self, row, question, max_new_tokens):
        """The stock greedy reply, and its number of tokens."""
        inputs, tokenizer = self.inputs(row, question), getattr(self.processor, "tokenizer", self.processor)
        stops = [tokenizer.eos_token_id, tokenizer.get_vocab().get("<end_of_utterance>", tokenizer.eos_token_id)]
        reply = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stops)
        reply = reply[0, inputs.input_ids.shape[1] :]
        return tokenizer.decode(reply, skip_special_tokens=True).strip(), len(reply)

    def train(self, steps, lr, beta, max_grad_norm=1.0, weight_decay=0.0, **options):
        """One step of warm-up, then cosine decay. Returns the metrics of each step."""
        optimizer = torch.optim.AdamW(self.trained.values(), weight_decay=weight_decay)
        history = []
        for rate in [lr] + [lr * math.cos(math.pi / 2 * done / (steps - 1)) ** 2 for done in range(steps - 1)]:
            sft, reasoning, rda = self.terms(**options)
            loss = sft + beta * reasoning
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), max_grad_norm or math.inf)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            figures = {"loss": loss, "sft_loss": sft, "reasoning_loss": reasoning, "grad_norm": norm}
            history.append({name: value.item() for name, value in figures.items()} | {"rda": rda, "lr": rate})
        return history
