#!/usr/bin/env bash
# Table 6: RAFT without each kind of trace, on one shot of CUB. Also A.5's swapped pairs, and no instruction.
source "$(dirname "$0")/common.sh"

task cub 1
traces
run raft
run without-negative --without negative
run without-positive --without positive
run sft --objective sft
run swapped --swap-pairs 1
run no-instruction --instruction ""
report
