# The paper's recipe (section 5). It keeps the paper's rate and rank for any model. Copy it to start your own.
#   deepspeed launch/train.py launch/recipes/paper.yaml --data traces.jsonl --output runs/mine
format_version: 1
model: Qwen/Qwen2.5-VL-7B-Instruct
steps: 400  # the paper takes 400 to 1600, by the size of the data
batch_size: 32
lr: 1.0e-4
warmup_ratio: 0.05
lora_rank: 4
lora_alpha: 8
decode: free  # the paper judges the model's own reply, and ranks no classes
unpaired: drop  # the paper trains only on rows that have a right and a wrong trace
