#!/usr/bin/env bash
# Figure 6: RAFT with teachers of different strength. TEACHERS holds NAME=URL pairs.
source "$(dirname "$0")/common.sh"

TEACHERS=${TEACHERS:-"
  Qwen/Qwen2.5-VL-3B-Instruct=http://localhost:8003/v1
  Qwen/Qwen2.5-VL-7B-Instruct=http://localhost:8007/v1
  Qwen/Qwen2.5-VL-72B-Instruct=$TEACHER_URL
  gpt-4.1=https://api.openai.com/v1
"}

compare() {
  local teacher name
  zero_shot "$MODEL"
  for teacher in $TEACHERS; do
    name=${teacher%%=*}
    traces "$name" "${teacher#*=}"
    run "raft-${name##*/}" --label "RAFT, taught by ${name##*/}"
  done
}

on_every_visual_task compare
report
