#!/usr/bin/env bash
# Table 1: visual and medical reasoning, from 128 examples.
source "$(dirname "$0")/common.sh"

for dataset in $VQA; do
  task "$dataset"
  traces
  zero_shot "$MODEL"
  zero_shot Qwen/Qwen2.5-VL-72B-Instruct --shard
  main_comparison
done
report
