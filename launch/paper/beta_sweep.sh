#!/usr/bin/env bash
# Figure 5a: accuracy against beta, on one shot of CUB.
source "$(dirname "$0")/common.sh"

task cub 1
traces
run raft
for beta in 0.0001 0.01 0.1 1; do
  run "beta-$beta" --beta "$beta"
done
report
