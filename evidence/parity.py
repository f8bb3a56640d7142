"""Do the fast path and the plain reference follow one loss curve in float32?"""

from dataclasses import dataclass
from pathlib import Path

from evidence.running import train_unless_finished
from evidence.summaries import Record, read_lines
from raft_fast.store.files import write_json_lines
from reference import tiny, trainer

TERMS = "loss", "sft_loss", "reasoning_loss"


@dataclass(frozen=True)
class Parity:
    steps: int = 100
    lr: float = 1e-3
    betas: tuple[float, ...] = (0.001, 1.0)

    def run(self, folder: Path) -> None:
        model = tiny.save_model("qwen2_5_vl", folder / "model")
        adapter = trainer.save_random_adapter(model, folder / "adapter")
        rows = tiny.rows([["a.png"], ["b.png", "c.png"], [], ["a.png"]])
        data = tiny.write_rows(folder, rows)
        for beta in self.betas:
            train_unless_finished(
                folder / f"fast-{beta:g}",
                model=model,
                adapter=adapter,
                data=data,
                unpaired="keep",
                steps=self.steps,
                batch_size=len(rows),
                lr=self.lr,
                warmup_ratio=0.5 / self.steps,  # one step, as the reference has
                beta=beta,
            )
            history = folder / f"plain-{beta:g}.jsonl"
            if not history.exists():
                write_json_lines(history, trainer.PlainRaft(model, adapter, data).train(self.steps, self.lr, beta))

    def summary(self, folder: Path) -> Record:
        def compared(beta: float, term: str) -> Record:
            fast, reference = (
                [step[term] for step in read_lines(folder / name)]
                for name in (f"fast-{beta:g}/metrics.jsonl", f"plain-{beta:g}.jsonl")
            )
            differences = [abs(ours / theirs - 1) for ours, theirs in zip(fast, reference, strict=True)]
            return {"fast": fast, "plain": reference, "largest_relative_difference": max(differences)}

        return {f"{beta:g}": {term: compared(beta, term) for term in TERMS} for beta in self.betas}
