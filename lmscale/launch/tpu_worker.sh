# The start-up script of every worker in a TPU slice. It needs nothing more from the user's machine:
# it installs, runs the job, reports to $MAILBOX, and deletes the slice however the job ends.
export HOME=${HOME:-/root} PATH=$PATH:/snap/bin
worker=$(hostname)
mkdir -p "$HOME/lmscale/inputs" && cd "$HOME/lmscale" && exec >>log 2>&1
echo $$ >worker.pid

nap() { sleep "$POLL_SECONDS" & wait $!; } # unlike a plain sleep, it lets a trap run at once
retry() { "$@" || { nap && "$@"; } || { nap && "$@"; }; }
storage() { timeout 300 gcloud storage "$@" 2>storage.errors; }
listing() { storage ls -l "$MAILBOX/"; }
publish_log() { cmp -s log sent || { cp log sending && storage cp sending "$MAILBOX/$worker.log" && mv sending sent; }; }
this_slice() {
  local request=(compute tpus queued-resources "$@" "$NAME" --project="$PROJECT" --zone="$ZONE" --quiet)
  gcloud "${request[@]}" || gcloud alpha "${request[@]}" # an older image's gcloud has only the alpha form
}

work() {
  echo "$worker: installing"
  if [[ $ATTENDED != True ]] && ! retry this_slice describe >/dev/null; then
    echo "This slice could not delete itself. Grant its service account roles/tpu.admin, or use --attended."
    exit 2
  fi
  retry gcloud storage cp "$BUNDLE" bundle.tar.gz && tar -xzf bundle.tar.gz || exit 1
  # The image's Python is too old for us, but it can fetch uv, which brings another.
  retry python3 -m pip install --quiet --target tools uv || exit 1
  [[ -d venv ]] || retry tools/bin/uv venv --quiet --python "$PYTHON_VERSION" venv || exit 1
  retry tools/bin/uv pip install --quiet --python venv/bin/python "${REQUIREMENTS[@]}" || exit 1
  ulimit -n 100000 -l unlimited 2>/dev/null # a start-up script does not get the limits of a login
  echo "$worker: starting"
  local root=$PWD
  cd inputs && exec env PYTHONPATH="$root/code" PYTHONUNBUFFERED=1 "${ENVIRONMENT[@]}" \
    "$root/venv/bin/python" -P -m lmscale "${FLAGS[@]}"
}

ask_job_to_save() { [[ $deadline ]] || { deadline=$((SECONDS + GRACE_SECONDS)) && kill -TERM "$job"; }; }

[[ -e exit_code ]] && storage rm "$MAILBOX/$worker.exit" # the VM has rebooted, and the job resumes
work &
job=$! deadline='' hung='' seen='' changed=$SECONDS
echo "$job" >job.pid
trap ask_job_to_save TERM

while kill -0 "$job" 2>/dev/null; do
  publish_log
  now=$(listing)
  [[ $now == "$seen" ]] || { seen=$now changed=$SECONDS; }
  [[ $now == *"$MAILBOX/stop"* ]] && ask_job_to_save
  if [[ ! $deadline ]] && ((SECONDS - changed > SILENT_SECONDS)); then
    echo "No worker has logged for $SILENT_SECONDS seconds (--silent_minutes): ending the job."
    hung=yes && ask_job_to_save
  fi
  [[ $deadline ]] && ((SECONDS > deadline)) && kill -KILL "$job"
  nap
done
wait "$job"
code=$?
[[ $hung ]] && code=124
echo "$code" >exit_code
retry publish_log
retry storage cp exit_code "$MAILBOX/$worker.exit"

# Wait for the other workers. After a SIGTERM that no user asked for, wait for the launcher as well:
# it takes a slice that has vanished for one that was deleted on purpose.
give_up=$((SECONDS + GRACE_SECONDS))
while ((SECONDS < give_up)); do
  now=$(listing)
  if (($(grep -c '\.exit$' <<<"$now") >= HOSTS)) && [[ $code != 143 || $now == *"$MAILBOX/stop"* ]]; then
    break
  fi
  nap
done
until this_slice delete --force --async; do
  echo "$worker: could not delete $NAME, which is still being paid for. Use --stop."
  publish_log
  sleep "$GRACE_SECONDS"
done
