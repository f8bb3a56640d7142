#!/usr/bin/env bash
# Table 4: text-only benchmarks on Qwen2.5-7B.
source "$(dirname "$0")/common.sh"

RECIPE=$LAUNCH/recipes/paper-text.yaml
for dataset in commonsenseqa imdb; do
  task "$dataset"
  traces
  main_comparison
  FROM=sft run sft-dpo --objective dpo
done
report
