"""Workers on a Ray cluster.

A call goes from the run (`cluster`) to Ray's driver, which is a process apart (`driver`, `relays`, `nodes`),
then to the actor on a node (`supervisor`), and from there to an ordinary worker process.
"""
