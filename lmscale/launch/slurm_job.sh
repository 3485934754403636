# The batch script of a Slurm job. It needs nothing more from the user's terminal: it runs one task for
# each GPU, and puts itself back in the queue after pre-emption, the time limit or a crash.
trap : TERM # the tasks get their own; outlive it, so that they have time to save

cd "$WORKING_FOLDER" || { echo 2 >"$MAILBOX/job.exit" && exit 2; }
# The first task to end must not kill one that is still writing. srun returns the highest exit code.
# Unless told to use CUDA, a JAX that lacks it would train on the CPUs beside the idle GPUs.
srun --cpus-per-task="$CPUS_PER_GPU" --kill-on-bad-exit=0 --wait=600 --export=ALL \
  env PYTHONPATH="$CODE${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 JAX_PLATFORMS=cuda,cpu "${ENVIRONMENT[@]}" \
  "$PYTHON" -P -m lmscale "${FLAGS[@]}"
code=$?

within_budget() { # counts one more of $1, and holds while there have been at most $2
  echo "$code" >>"$MAILBOX/$1" && (($(wc -l <"$MAILBOX/$1") <= $2))
}

state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
case $code in
0 | 2 | 3) ;;
*)
  # Slurm is itself requeueing or cancelling the job. A requeue now would undo the user's scancel.
  [[ $state && $state != RUNNING ]] && exit "$code"
  if [[ $code == 130 || $code == 143 ]]; then
    budget=(preemptions "$MAX_PREEMPTIONS")
  else
    budget=(crashes "$MAX_CRASHES")
  fi
  if [[ ! -e $MAILBOX/stop ]] && within_budget "${budget[@]}"; then
    echo "The job ended with code $code: back to the queue, to resume."
    trap '' TERM # the requeue signals this script's children, scontrol among them
    scontrol requeue "$SLURM_JOB_ID" && exit "$code"
  fi
  ;;
esac
echo "$code" >"$MAILBOX/job.exit"
exit "$code"
