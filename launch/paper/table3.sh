#!/usr/bin/env bash
# Table 3: RAFT against DPO alone, and against DPO, SimPO and ORPO after SFT.
source "$(dirname "$0")/common.sh"

compare() {
  traces
  run sft --objective sft
  run dpo --objective dpo
  for objective in dpo simpo orpo; do
    FROM=sft run "sft-$objective" --objective "$objective"
  done
  run raft
}

for dataset in $VQA; do
  task "$dataset"
  compare
done
for dataset in $FINE_GRAINED; do
  task "$dataset" 1
  compare
done
report
