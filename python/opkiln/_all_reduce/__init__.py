"""The all-reduce between the processes of one machine, through shared memory."""
