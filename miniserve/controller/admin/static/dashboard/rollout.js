// An update in progress: a rolling update, or a canary with the old version beside it.

import { promoteButton, rollBackButton } from "./actions.js";
import { html } from "./dom.js";
import { formatNumber } from "./format.js";
import { deploymentsOf, wasRolledBack } from "./health.js";
import { bar, trafficFigures } from "./parts.js";

/** `deployments` are those of the application that the page is about. Null if there is no update. */
export function rolloutPanel(app, deployments = deploymentsOf(app)) {
  if (app.canary) return canaryPanel(app, deployments);
  const updating = deployments.filter((deployment) => deployment.status === "UPDATING");
  if (updating.length === 0) return null;
  return html("section#update.card", html("h2", rolloutTitle(app)), updating.map(rolloutProgress));
}

export function describeCanary({ version, canary }) {
  let text = `Canary of version ${version}: ${canary.stage}, ${formatNumber(canary.percent)}% of requests`;
  if (canary.next_step_in_s !== null)
    text += `, next step in ${Math.round(canary.next_step_in_s)} s`;
  return text;
}

function canaryPanel(app, deployments) {
  const buttons = html("span.row.end", promoteButton(app), rollBackButton(app));
  const pairs = deployments
    .filter((deployment) => deployment.canary)
    .map((old) =>
      html("div.columns", { "data-key": old.name }, side("old", old), side("new", old.canary)),
    );
  return html(
    "section#update.card",
    html("div.row", html("h2", describeCanary(app)), buttons),
    bar({ share: app.canary.percent / 100, colour: "violet" }),
    pairs,
  );
}

function side(role, deployment) {
  const heading = html("h3", `${deployment.name}, ${role} ${deployment.app_version}`);
  return html(`div.card.${role}`, heading, trafficFigures([deployment]));
}

function rolloutTitle(app) {
  if (app.status === "DELETING") return "Deleting";
  if (wasRolledBack(app)) return `Rolling back to version ${app.version}`;
  return `Deploying version ${app.version}`;
}

function rolloutProgress(deployment) {
  const newReplicas = deployment.replicas.filter(({ version }) => version === deployment.version);
  const shareIn = (state) => {
    const count = newReplicas.filter((replica) => replica.state === state).length;
    return count / Math.max(1, deployment.target_num_replicas);
  };
  return [
    bar(
      { share: shareIn("RUNNING"), colour: "violet" },
      { share: shareIn("STARTING"), colour: "busy" },
    ),
    html("p.muted.small", `${deployment.name}: ${deployment.progress}`),
  ];
}
