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

on_every_visual_task compare
report
