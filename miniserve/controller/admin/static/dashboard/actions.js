// The buttons that change an application. Each asks for confirmation in a dialog.

import { change } from "./api.js";
import { byId, html } from "./dom.js";

export function scaleButton(app, deployment) {
  const scaling = deployment.deployment_config.autoscaling_config;
  const fields = () => {
    if (!scaling)
      return [numberField("num_replicas", "Replicas", deployment.target_num_replicas, 1)];
    return [
      numberField("min_replicas", "At least", scaling.min_replicas, 0),
      numberField("max_replicas", "At most", scaling.max_replicas, 1),
    ];
  };
  return button({
    verb: "Scale",
    question: `Scale ${app.name} / ${deployment.name}?`,
    explanation:
      "This holds until the next deploy. A replica that stops finishes its requests first.",
    fields,
    path: [app.name, "deployments", deployment.name, "scale"],
  });
}

export function promoteButton(app) {
  return button({
    verb: "Promote",
    question: `Promote version ${app.version} of ${app.name}?`,
    explanation: `It gets all requests, and version ${app.canary.stable_version} stops.`,
    path: [app.name, "promote"],
  });
}

/** Without `deploy`, it ends the canary, or else returns to the last good version. */
export function rollBackButton(app, deploy) {
  let explanation = "The last good version before it replaces it, in a rolling update.";
  if (app.canary) explanation = `Version ${app.canary.stable_version} gets all requests again.`;
  if (deploy) explanation = `Deploy ${deploy.number}, of version ${deploy.version}, replaces it.`;
  return button({
    verb: "Roll back",
    label: deploy && `Roll back to ${deploy.number}`,
    question: `Roll back version ${app.version} of ${app.name}?`,
    explanation,
    path: [app.name, "rollback"],
    body: deploy && { to: deploy.number },
  });
}

function numberField(name, label, value, min) {
  return html("label", label, html("input", { type: "number", name, value, min, required: "" }));
}

function button(action) {
  const attributes = { type: "button", "data-key": action.verb, onclick: () => confirm(action) };
  return html("button", attributes, `${action.label ?? action.verb}…`);
}

function confirm({ verb, question, explanation, fields = () => [], path, body }) {
  const dialog = byId("confirm");
  const form = dialog.querySelector("form");
  byId("question").textContent = question;
  byId("choices").replaceChildren(html("p", explanation), ...fields());
  byId("refusal").textContent = "";
  byId("proceed").textContent = verb;
  byId("cancel").onclick = () => dialog.close();

  let isSending = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return; // A second rollback would go back a further version.
    isSending = true;
    const counts = [...new FormData(form)].map(([name, value]) => [name, Number(value)]);
    try {
      await change(["applications", ...path], { ...body, ...Object.fromEntries(counts) });
      dialog.close();
    } catch (error) {
      byId("refusal").textContent = error.message;
    }
    isSending = false;
  };
  dialog.showModal();
}
