# The body of a job's shutdown script, which runs as root on every host that is preempted, stopped
# or rebooted. The system signals the trainer only once the network is down, which is too late for
# a checkpoint. So this script signals it now, and delays the shutdown until the agent has ended.
exec 8<"${HOME:-/root}/.tputrain/$job_id/agent.pid" || exit 0
flock --nonblock 8 && exit 0 # The lock is free, so no agent is running.
kill -TERM "$(cat <&8)"
flock --wait "$grace_seconds" 8
