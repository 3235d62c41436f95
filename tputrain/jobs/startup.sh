# The body of a job's startup script, which runs as root on every host, at every boot.
# payload.py adds the lines that set job_id, files and shutdown_seconds.
set -eu
export HOME=${HOME:-/root}
mkdir -p "$HOME/.tputrain/$job_id"
cd "$HOME/.tputrain/$job_id"

exec 9>lock
flock --nonblock 9 || exit 0 # This job is running here already.
mkdir -p agent
for name in "${!files[@]}"; do
  printf '%s' "${files[$name]}" >"$name"
done

# The TPU is deleted no matter how the agent ends. If the agent failed, the machine may be shutting
# down, so the deletion first waits for shutdown_seconds ($0 below). A reboot then resumes the job,
# and a preemption is still seen as a preemption.
setsid bash -c '
  trap "" HUP TERM
  (
    exec 8>agent.pid # Locked for as long as the agent runs: see shutdown.sh.
    flock 8
    echo $BASHPID >&8
    exec python3 -m agent run
  ) || sleep "$0"
  python3 -m agent delete
' "$shutdown_seconds" </dev/null >>log.txt 2>&1 &
