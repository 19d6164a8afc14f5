"""Communication between the ranks of one process group.

The rest of lazyreduce talks to other ranks in two ways:

- `Group.merge` combines a small message from every rank, over the `channel`.
- `Transport.start` begins to move a flat tensor, and returns a `Work`. `transports` chooses between
  shared memory (`shm`) and a `Communicator`, which launches collectives on a backend of torch's.

Every wait for another rank goes through `failure.Watchdog`, which keeps the timeout, finds out who
is to blame, and releases the other ranks. A `Link` holds a group's watchdog and communicators.

The "private channel" is a set of Gloo groups that lazyreduce opens beside the program's process
group, so that our messages cannot be paired with the program's own collectives. A "group rank"
counts within the process group, and a "global rank" within the whole job.
"""
