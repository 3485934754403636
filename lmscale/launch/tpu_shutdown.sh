# Runs when a TPU VM is pre-empted. It passes the notice on and holds the shutdown while the job saves.
cd "${HOME:-/root}/lmscale" || exit
kill -TERM "$(<worker.pid)"
while kill -0 "$(<job.pid)" 2>/dev/null; do sleep 0.2; done
