"""Everything that a simulation needs besides the deployment's settings."""

from dataclasses import dataclass, field

from miniserve.config import ClusterConfig, DeploymentConfig
from miniserve.tools.simulate.batching import Batching
from miniserve.tools.simulate.nodes import Nodes
from miniserve.tools.simulate.result import Result
from miniserve.tools.simulate.simulator import Simulation


@dataclass(frozen=True)
class Scenario:
    arrivals: list[float]
    durations: list[float]
    startup_s: float
    priorities: list[int] | None = None
    warm_startup_s: float | None = None
    batching: Batching | None = None
    timeout_s: float | None = None
    tail_s: float = 0
    late_s: float | None = None
    """It overrides each config's `target_wait_s` as the wait after which a request is late."""
    stats: dict[str, str] = field(default_factory=dict)
    """See `user_policy.py`."""
    cluster: ClusterConfig | None = None
    head_resources: dict[str, float] = field(default_factory=dict)

    def run(self, config: DeploymentConfig, count: int | None = None) -> Result:
        """Simulate all requests, or only the first `count`."""
        nodes = None
        if self.cluster:
            nodes = Nodes(self.cluster, config, self.head_resources)
        simulation = Simulation(
            config,
            self.startup_s,
            nodes,
            batching=self.batching,
            timeout_s=self.timeout_s,
            warm_startup_s=self.warm_startup_s,
            stats=self.stats,
        )
        priorities = self.priorities and self.priorities[:count]
        result = simulation.run(
            self.arrivals[:count], self.durations[:count], self.tail_s, priorities
        )
        if self.late_s is not None:
            result.late_s = self.late_s
        return result
