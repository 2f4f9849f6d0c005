"""The worker: the process that starts, watches and stops every other process of its node.

Start at `main.py` and `node.py`, which have the node's start-up and shutdown. The rest:

    claims.py           takes the node's ports and its temporary folder (folder.py)
    machine.py          detects its CPUs and memory, and with gpus.py its GPUs
    state.py            whether the node has joined, is leaving, or is stopping
    supervisor.py       keeps the controller and the proxies running, with hangs.py
    route_mirror.py     keeps the node's copy of the routes
    controller_link.py  connects to the controller, and reports to it
    replicas.py         runs one replica, with health.py, cpu.py, memory.py and stacks.py
    usage.py            measures all replicas for the status
    builders.py         runs one builder
    environments.py     provides their code (blobs.py), their variables (variables.py) and their
                        pip packages (virtualenvs.py, requirements.py)
    spawner.py          starts each child through forkserver.py, by fork_protocol.py
    logs/               captures, stores and reads the output of them all
"""
