// What the status says about each application and deployment, and above all what is wrong with it.

// A colour is the name of a class in dashboard.css. Any other status is "busy".
const COLOUR_BY_STATUS = {
  RUNNING: "good",
  HEALTHY: "good",
  ALIVE: "good",
  STOPPING: "muted",
  UNHEALTHY: "bad",
  DEPLOY_FAILED: "bad",
  UNREACHABLE: "bad",
};

export function colourOf(status) {
  return COLOUR_BY_STATUS[status] ?? "busy";
}

export function deploymentsOf(app) {
  return Object.values(app.deployments);
}

/** The deployment, and its canary if it has one. */
export function sidesOf(deployment) {
  return deployment.canary ? [deployment, deployment.canary] : [deployment];
}

export function replicasOf(deployment) {
  return sidesOf(deployment).flatMap((side) => side.replicas);
}

export function countReady(replicas) {
  return replicas.filter((replica) => replica.state === "RUNNING").length;
}

export function sum(items, valueOf) {
  return items.reduce((total, item) => total + (valueOf(item) ?? 0), 0);
}

/** The figures of one or both sides. Percentiles cannot be added, so each is the larger one. */
export function figuresOf(sides) {
  const replicas = sides.flatMap((side) => side.replicas);
  const largest = (field) => {
    const values = sides.map((side) => side.recent[field]).filter((value) => value !== null);
    return values.length > 0 ? Math.max(...values) : null;
  };
  const rps = sum(sides, (side) => side.recent.rps);
  return {
    ready: `${countReady(replicas)} / ${sum(sides, (side) => side.target_num_replicas)}`,
    running: sum(sides, (side) => side.running),
    queued: sum(sides, (side) => side.queued),
    rps,
    failedShare: rps > 0 ? sum(sides, (side) => side.recent.error_rps) / rps : null,
    p50: largest("p50_s"),
    p99: largest("p99_s"),
    memory: sum(replicas, (replica) => replica.memory_bytes) || null,
  };
}

/** Each trouble has a `kind`, a `message`, a `colour` and perhaps a `replica_id`. Worst first. */
export function deploymentTroubles(deployment) {
  const sides = sidesOf(deployment);
  const unhealthy = sides.filter((side) => side.status === "UNHEALTHY");
  return [
    ...unhealthy.map(({ message }) => ({ kind: "unhealthy", message, colour: "bad" })),
    ...sides.flatMap((side) => side.problems).map((one) => ({ ...one, colour: "bad" })),
    ...sides.flatMap((side) => side.symptoms).map((one) => ({ ...one, colour: "busy" })),
  ];
}

export function applicationTroubles(app) {
  const troubles = app.warnings.map((message) => ({ kind: "warning", message, colour: "busy" }));
  const last = app.deploys.at(-1);
  if (app.status === "DEPLOY_FAILED") {
    troubles.unshift({ kind: "deploy failed", message: app.message, colour: "bad" });
  } else if (wasRolledBack(app)) {
    troubles.unshift({ kind: "rolled back", message: app.message || last.message, colour: "bad" });
  } else if (app.message && app.status !== "UNHEALTHY") {
    troubles.unshift({ kind: "notice", message: app.message, colour: "busy" });
  }
  return troubles;
}

/** True if the last deploy failed, and the version before it serves. */
export function wasRolledBack(app) {
  return app.deploys.at(-1).outcome === "rolled_back";
}
