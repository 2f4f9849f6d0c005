// An application's page.

import { rollBackButton } from "./actions.js";
import { servingLink } from "./addresses.js";
import { html } from "./dom.js";
import { errorsPanel } from "./errors.js";
import { eventsPanel } from "./events.js";
import { applicationTroubles, deploymentsOf, deploymentTroubles } from "./health.js";
import {
  applicationBadges,
  badge,
  dateTime,
  deploymentTable,
  foldedMessage,
  note,
  pageTitle,
  panel,
  table,
  troubleCards,
} from "./parts.js";
import { rolloutPanel } from "./rollout.js";
import { slowestPanel } from "./slowest.js";

const COLOUR_BY_OUTCOME = {
  succeeded: "good",
  deploying: "busy",
  failed: "bad",
  rolled_back: "bad",
};

export function applicationPage(status, app) {
  const selection = { app: app.name };
  const url = servingLink(status, app);
  const canRollBack = !app.canary && app.deploys.some((deploy) => canReturnTo(app, deploy));
  return [
    pageTitle(
      [app.name],
      applicationBadges(app),
      canRollBack && html("span.end", rollBackButton(app)),
    ),
    note(`Version ${app.version}`, url && [" serves on ", url]),
    troubleCards([app.name], applicationTroubles(app)),
    deploymentsOf(app).map((one) => troubleCards([app.name, one.name], deploymentTroubles(one))),
    rolloutPanel(app),
    panel("deployments", "Deployments", deploymentTable(app)),
    historyPanel(app),
    errorsPanel(status, selection),
    slowestPanel(selection, 5),
    eventsPanel(selection, 30),
  ];
}

function canReturnTo(app, deploy) {
  return deploy.outcome === "succeeded" && deploy.version !== app.version;
}

function historyPanel(app) {
  const columns = [
    ["Deploy", (deploy) => String(deploy.number)],
    ["Time", (deploy) => dateTime(deploy.time)],
    ["Version", (deploy) => deploy.version],
    ["Outcome", ({ outcome }) => badge(outcome, COLOUR_BY_OUTCOME[outcome] ?? "muted")],
    ["Notes", deployNotes, "prose"],
    ["Action", (deploy) => canReturnTo(app, deploy) && rollBackButton(app, deploy), "number"],
  ];
  const deploys = app.deploys.toReversed();
  return panel(
    "history",
    "Deploy history",
    table("Deploys", columns, deploys, (one) => one.number),
  );
}

function deployNotes(deploy) {
  const notes = [
    deploy.description,
    deploy.git_commit && `commit ${deploy.git_commit}`,
    deploy.returns_to && `a return to deploy ${deploy.returns_to}`,
    deploy.rolled_back_by && `left by the rollback in deploy ${deploy.rolled_back_by}`,
    deploy.message,
  ];
  return notes.filter(Boolean).map(foldedMessage);
}
