#!/usr/bin/env bash
# Table 2: fine-grained recognition from 1, 4 and 8 shots.
source "$(dirname "$0")/common.sh"

for dataset in $FINE_GRAINED; do
  for shots in 1 4 8; do
    task "$dataset" "$shots"
    traces
    if ((shots == 1)); then  # the test rows are the same for every number of shots
      zero_shot "$MODEL"
      zero_shot Qwen/Qwen2.5-VL-72B-Instruct --shard
    fi
    main_comparison
  done
done
report
