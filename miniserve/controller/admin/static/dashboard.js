// The dashboard. Each second it fetches the instance's state from the admin API and redraws.
//
// Text from users and their clients enters the page only as text nodes, never as markup.
// The sections below are: formatting, building elements, panels, charts, polling and start-up.

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 4000;
const FETCHED_EVENTS = 1000;
const LISTED_EVENTS = 100;
const MAX_HEADLINE_LENGTH = 200;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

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

const LIVE = { label: "Live", colour: "good" };
const LOCKED = { label: "Locked", colour: "muted" };
const DISCONNECTED = { label: "Disconnected", colour: "bad" };

// `field` names a value in the points of the timeline. The area under the first series is filled.
// The vertical axis reaches at least `minTop`. Just above 2 gives it whole-number grid lines.
const CHARTS = [
  {
    title: "Load",
    format: formatNumber,
    minTop: 2.1,
    series: [
      { field: "load", label: "in flight", colour: "blue" },
      { field: "queued", label: "queued", colour: "busy" },
    ],
  },
  {
    title: "Replicas",
    format: formatNumber,
    minTop: 2.1,
    isStepped: true,
    series: [
      { field: "ready", label: "ready", colour: "good" },
      { field: "target", label: "target", colour: "muted" },
    ],
  },
  {
    title: "Latency",
    format: formatDuration,
    minTop: 0.01,
    series: [
      { field: "p50_s", label: "p50", colour: "blue" },
      { field: "p99_s", label: "p99", colour: "violet" },
    ],
  },
  {
    title: "Requests a second",
    format: formatNumber,
    minTop: 2.1,
    series: [
      { field: "rps", label: "all", colour: "blue" },
      { field: "error_rps", label: "errors", colour: "bad" },
    ],
  },
];
// In pixels. The left and bottom margins hold the labels of the axes.
const CHART_MARGIN = { left: 50, right: 4, top: 12, bottom: 20 };
const GRID_ROWS = 4;
const TOOLTIP_REACH_PX = 6;
const TOOLTIP_EVENTS = 6;

/** The names of the application and deployment that the user has clicked. */
let selection = JSON.parse(sessionStorage.chosen ?? "{}");
/** What the charts show. It is kept so that they can be redrawn between polls. */
let chartData = { now: 0, seconds: 60, points: [], events: [] };
/** The figure that the mouse is over and the position in it, or null. */
let pointer = null;
let lastAnswerTime = null;
let latestPollId = 0;

// Formatting.

function formatNumber(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

function formatDuration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${toThreeDigits(seconds * 1000)} ms`;
  return `${toThreeDigits(seconds)} s`;
}

function toThreeDigits(value) {
  return Number(value.toPrecision(3));
}

function formatTime(epochSeconds) {
  return new Date(epochSeconds * 1000).toLocaleTimeString("en-GB");
}

/** "DEPLOY_FAILED" becomes "Deploy failed". */
function formatStatus(status) {
  return status[0] + status.slice(1).toLowerCase().replaceAll("_", " ");
}

function colourOf(status) {
  return COLOUR_BY_STATUS[status] ?? "busy";
}

function deploymentsOf(app) {
  return Object.values(app.deployments);
}

/** The deployment, and its canary if it has one. */
function sidesOf(deployment) {
  return deployment.canary ? [deployment, deployment.canary] : [deployment];
}

function replicasOf(deployment) {
  return sidesOf(deployment).flatMap((side) => side.replicas);
}

function problemsOf(deployment) {
  return sidesOf(deployment).flatMap((side) => side.problems);
}

function countReady(deployment) {
  return replicasOf(deployment).filter((replica) => replica.state === "RUNNING").length;
}

// Building elements.
//
// A child is a node, a string or an array of those. A falsy child is left out, so
// `condition && html(...)` is an optional child.

function byId(id) {
  return document.getElementById(id);
}

function flatten(children) {
  return children.flat().filter(Boolean);
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  return element;
}

/** Create an HTML element from a tag and its classes, such as "p.muted.small". */
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  element.append(...flatten(children));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  element.append(...flatten(children));
  return withAttributes(element, attributes);
}

function badge(status) {
  return html(`span.badge.${colourOf(status)}`, formatStatus(status));
}

function dot(colour, title) {
  return withAttributes(html(`span.dot.${colour}`), { title });
}

function cardHeading(name, status) {
  return html("div.row", html("h3", name), html("span.end", badge(status)));
}

/** A horizontal bar. Each segment has a `colour`, and a `share` of the width from 0 to 1. */
function bar(...segments) {
  const spans = segments.map(({ share, colour }) => {
    const span = html(`span.${colour}`);
    span.style.width = `${100 * share}%`;
    return span;
  });
  return html("div.bar", spans);
}

/** Give `parent` these children. Equal nodes stay in place, which keeps focus and selected text. */
function patch(parent, children) {
  for (const [index, child] of children.entries()) {
    const existing = parent.childNodes[index];
    if (existing) {
      patchNode(existing, child);
    } else {
      parent.append(child);
    }
  }
  while (parent.childNodes.length > children.length) {
    parent.lastChild.remove();
  }
}

function patchNode(existing, replacement) {
  // An open <details> stays open. Those with a key can change places, so showErrors handles them.
  if (existing.open && !existing.dataset.key && replacement.tagName === "DETAILS") {
    replacement.open = true;
  }
  if (existing.isEqualNode(replacement)) return;
  const onlyChildrenDiffer = existing.cloneNode().isEqualNode(replacement.cloneNode());
  if (onlyChildrenDiffer) {
    patch(existing, [...replacement.childNodes]);
  } else {
    existing.replaceWith(replacement);
  }
}

function show(id, ...children) {
  patch(byId(id), flatten(children));
}

// Panels.

function showApps(apps, selectedDeployment) {
  const cards = apps.map((app) => appCard(app, selectedDeployment));
  show("apps", cards, apps.length === 0 && html("p.muted", "None"));
}

function appCard(app, selectedDeployment) {
  let description = `version ${app.version}`;
  if (app.route_prefix) description += ` at ${app.route_prefix}`;
  const buttons = deploymentsOf(app).map((deployment) =>
    deploymentButton(app, deployment, deployment === selectedDeployment),
  );
  const heading = cardHeading(app.name, app.status);
  return html("div.card", heading, html("p.muted.small", description), buttons);
}

function deploymentButton(app, deployment, isSelected) {
  const [problem] = problemsOf(deployment);
  const button = html(
    "button.row",
    problem
      ? dot("bad", problem.kind)
      : dot(colourOf(deployment.status), formatStatus(deployment.status)),
    html("span", deployment.name),
    html("span.end.muted.small", `${countReady(deployment)}/${deployment.target_num_replicas}`),
  );
  return withAttributes(button, {
    "aria-current": isSelected,
    "data-app": app.name,
    "data-deployment": deployment.name,
  });
}

function showNodes(nodes, apps) {
  const replicas = apps.flatMap(deploymentsOf).flatMap(replicasOf);
  replicas.sort((a, b) => a.replica_id.localeCompare(b.replica_id, "en", { numeric: true }));
  const replicasByNode = Map.groupBy(replicas, (replica) => replica.node_id);

  const cards = Object.entries(nodes).map(([name, node]) =>
    html(
      "div.card",
      cardHeading(name, node.status),
      reservation(node, "CPU"),
      reservation(node, "GPU"),
      replicaChips(replicasByNode.get(name) ?? []),
    ),
  );
  const unplaced = replicasByNode.get(null);
  if (unplaced) {
    cards.push(html("div.card", html("h3", "Waiting for a node"), replicaChips(unplaced)));
  }
  show("nodes", cards);
}

/** A bar and a caption for how much of a resource is reserved, if the node has any of it. */
function reservation(node, resource) {
  const total = node.resources[resource];
  if (!total) return [];
  const reserved = total - (node.free[resource] ?? 0);
  const caption = `${formatNumber(reserved)} of ${formatNumber(total)} ${resource} reserved`;
  return [bar({ share: reserved / total, colour: "blue" }), html("p.muted.small", caption)];
}

function replicaChips(replicas) {
  const chips = replicas.map((replica) => {
    const chip = html(`span.chip.${colourOf(replica.state)}`, replica.replica_id);
    const pid = replica.pid ?? "unknown";
    const version = replica.app_version ?? "unknown";
    chip.title = `${formatStatus(replica.state)}, version ${version}, pid ${pid}`;
    return chip;
  });
  return html("div.row.wrap", chips);
}

function showTitle(app, deployment) {
  const target = deployment.target_num_replicas;
  const noun = target === 1 ? "replica" : "replicas";
  const heading = html("h1", html("span.muted", `${app.name} / `), deployment.name);
  show(
    "title",
    html("div.row.wrap", heading, badge(deployment.status)),
    html("p.muted", `Why ${target} ${noun}: ${deployment.why}`),
  );
}

function showFigures(deployment) {
  const total = (figure) => sidesOf(deployment).reduce((sum, side) => sum + figure(side), 0);
  const queued = total((side) => side.queued);
  const errorRate = total((side) => side.recent.error_rps);
  // Two percentiles cannot be added, so during a canary these are the old version's.
  const latency = deployment.canary ? "Old version" : "Latency";
  show(
    "figures",
    keyFigure("Replicas ready", `${countReady(deployment)} / ${deployment.target_num_replicas}`),
    keyFigure("Running", formatNumber(total((side) => side.running))),
    keyFigure("Queued", formatNumber(queued), queued > 0 && "busy"),
    keyFigure("Requests / s", formatNumber(total((side) => side.recent.rps))),
    keyFigure("Errors / s", formatNumber(errorRate), errorRate > 0 && "bad"),
    keyFigure(`${latency} p50`, formatDuration(deployment.recent.p50_s)),
    keyFigure(`${latency} p99`, formatDuration(deployment.recent.p99_s)),
  );
}

function keyFigure(label, text, colour) {
  const value = html("dd", text);
  if (colour) value.classList.add(colour);
  return html("div", html("dt", label), value);
}

/** Show the application's message. One of several lines is folded below its first line. */
function showNotice(app, deployment) {
  const problems = problemsOf(deployment).map(({ kind, message }) => `${kind}: ${message}`);
  const notes = [...problems, app.message, ...app.warnings].filter(Boolean);
  const [firstLine, ...otherLines] = notes.join("\n").trim().split("\n");
  const colour = problems.length > 0 || colourOf(app.status) === "bad" ? "bad" : "busy";
  if (!firstLine) {
    show("notice");
  } else if (otherLines.length === 0) {
    show("notice", html(`p.card.${colour}`, firstLine));
  } else {
    const folded = html("pre", otherLines.join("\n"));
    show("notice", html(`details.card.${colour}`, html("summary", firstLine), folded));
  }
}

function showRollout(app) {
  if (app.canary) {
    show("update", canaryCard(app));
    return;
  }
  const updating = deploymentsOf(app).filter((deployment) => deployment.status === "UPDATING");
  if (updating.length === 0) {
    show("update");
    return;
  }
  show("update", html("div.card", html("h3", rolloutTitle(app)), updating.map(rolloutProgress)));
}

function canaryCard(app) {
  const { stage, percent } = app.canary;
  const title = `Canary of version ${app.version}: ${stage}, ${formatNumber(percent)}% of requests`;
  const sides = deploymentsOf(app)
    .filter((deployment) => deployment.canary)
    .flatMap((deployment) => [sideFigures("old", deployment), sideFigures("new", deployment.canary)]);
  const share = bar({ share: percent / 100, colour: "violet" });
  const remark = html("p.muted.small", "The charts leave out the canary's replicas and requests.");
  return html("div.card", html("h3", title), share, sides, remark);
}

function sideFigures(role, { name, app_version, recent }) {
  const rates = `${formatNumber(recent.rps)} requests / s, ${formatNumber(recent.error_rps)} errors / s`;
  const latency = `p50 ${formatDuration(recent.p50_s)}`;
  return html("p.small", `${name}, ${role} ${app_version}: ${rates}, ${latency}`);
}

function rolloutTitle(app) {
  if (app.status === "DELETING") return "Deleting";
  if (app.deploys.at(-1).outcome === "rolled_back") return `Rolling back to version ${app.version}`;
  return `Deploying version ${app.version}`;
}

function rolloutProgress(deployment) {
  const newReplicas = deployment.replicas.filter(({ version }) => version === deployment.version);
  const shareIn = (state) => {
    const count = newReplicas.filter((replica) => replica.state === state).length;
    return count / Math.max(1, deployment.target_num_replicas);
  };
  const running = { share: shareIn("RUNNING"), colour: "violet" };
  const starting = { share: shareIn("STARTING"), colour: "busy" };
  const caption = `${deployment.name}: ${deployment.progress}`;
  return html("div", bar(running, starting), html("p.muted.small", caption));
}

function showEvents(events) {
  const newestFirst = events.slice(-LISTED_EVENTS).reverse();
  show("events", newestFirst.map(eventRow), events.length === 0 && html("li.muted", "None yet."));
}

function eventRow(event) {
  const subject = event.deployment ?? event.app ?? "cluster";
  return html(
    "li.row",
    html("time", formatTime(event.time)),
    dot(`${event.kind}-event`, event.kind),
    html("span", html("span.muted", `${subject} `), event.message),
  );
}

/** Show one entry for each distinct traceback of a deployment, newest first. */
function showErrors(errors) {
  const groups = Map.groupBy(
    errors.toReversed(),
    (error) => `${error.app}/${error.deployment}\n${error.traceback}`,
  );
  const openEntries = [...byId("errors").querySelectorAll("[open]")];
  const openKeys = new Set(openEntries.map((entry) => entry.dataset.key));
  const entries = [...groups].map(([key, repeats]) => {
    const entry = errorEntry(repeats[0], repeats.length);
    entry.open = openKeys.has(key);
    entry.dataset.key = key;
    return entry;
  });
  const placeholder = html("p.muted", "No handler has raised an exception.");
  show("errors", entries, errors.length === 0 && placeholder);
}

function errorEntry(error, count) {
  const summary = html(
    "summary",
    html("time", `${formatTime(error.time)} `),
    html("span.bad", exceptionLine(error.traceback).slice(0, MAX_HEADLINE_LENGTH)),
    count > 1 && html("span.muted", ` × ${count}`),
  );
  const origin = `${error.app} / ${error.replica_id} · request ${error.request_id}`;
  return html("details", summary, html("p.muted.small", origin), html("pre", error.traceback));
}

/** In a Python traceback, the exception is on the first unindented line after the last frame. */
function exceptionLine(traceback) {
  const lines = traceback.trimEnd().split("\n");
  const lastFrame = lines.findLastIndex((line) => line.startsWith("  File "));
  return lines.slice(lastFrame + 1).find((line) => /^\S/.test(line)) ?? lines[0];
}

// Charts.

/** Maps times and values to the pixels of one chart. */
class Axes {
  constructor(chart, figure) {
    const { width, height } = figure.querySelector("svg").getBoundingClientRect();
    this.left = CHART_MARGIN.left;
    this.right = width - CHART_MARGIN.right;
    this.top = CHART_MARGIN.top;
    this.bottom = height - CHART_MARGIN.bottom;

    const valuesOf = ({ field }) => chartData.points.map((point) => point[field]);
    const highest = Math.max(chart.minTop, ...chart.series.flatMap(valuesOf));
    this.gridStep = gridStep(highest);
    this.rows = Math.ceil(highest / this.gridStep);
  }

  x(time) {
    const age = chartData.now - time;
    return this.right - ((this.right - this.left) * age) / chartData.seconds;
  }

  y(value) {
    const topValue = this.rows * this.gridStep;
    return this.bottom - ((this.bottom - this.top) * value) / topValue;
  }

  verticalLine(time, attributes = {}) {
    const x = this.x(time);
    return svg("line", { x1: x, x2: x, y1: this.top - 4, y2: this.bottom, ...attributes });
  }
}

/** The smallest step of 1, 2 or 5 times a power of ten of which GRID_ROWS reach `highest`. */
function gridStep(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / GRID_ROWS));
  const steps = [1, 2, 5, 10].map((factor) => factor * power);
  return steps.find((step) => step * GRID_ROWS >= highest);
}

function valueGrid(chart, axes) {
  const elements = [];
  for (let row = 0; row <= axes.rows; row++) {
    const value = row * axes.gridStep;
    const y = Math.round(axes.y(value)) + 0.5; // A line is sharp in the middle of a pixel.
    elements.push(
      svg("line", { class: "grid", x1: axes.left, x2: axes.right, y1: y, y2: y }),
      svg("text", { x: axes.left - 6, y: y + 4, "text-anchor": "end" }, chart.format(value)),
    );
  }
  return elements;
}

function timeLabels(axes) {
  const { now, seconds } = chartData;
  const interval = seconds === 60 ? 15 : seconds / 5;
  const length = interval < 60 ? "HH:MM:SS".length : "HH:MM".length;
  // A label that is nearer to an edge would overlap the value labels or be cut off.
  const minX = axes.left + 10;
  const maxX = axes.right - 24;
  const labels = [];
  for (let time = Math.floor(now / interval) * interval; axes.x(time) > minX; time -= interval) {
    const position = { x: axes.x(time), y: axes.bottom + 16, "text-anchor": "middle" };
    if (position.x < maxX) {
      labels.push(svg("text", position, formatTime(time).slice(0, length)));
    }
  }
  return labels;
}

/** The coordinates of a series, as unbroken runs. A second without a value breaks the line. */
function unbrokenRuns(field, axes) {
  const runs = [[]];
  for (const point of chartData.points) {
    if (point[field] === null) {
      runs.push([]);
    } else {
      runs.at(-1).push({ x: axes.x(point.time).toFixed(1), y: axes.y(point[field]).toFixed(1) });
    }
  }
  return runs.filter((run) => run.length > 0);
}

function pathThrough(run, isStepped) {
  const moves = run.map(({ x, y }) => (isStepped ? `H${x}V${y}` : `L${x},${y}`));
  return `M${run[0].x},${run[0].y}${moves.join("")}`;
}

function seriesPaths(chart, axes) {
  const paths = [];
  // The first series is drawn last, so that it is on top.
  for (const series of chart.series.toReversed()) {
    for (const run of unbrokenRuns(series.field, axes)) {
      const line = pathThrough(run, chart.isStepped);
      if (series === chart.series[0]) {
        const area = `${line}V${axes.bottom}H${run[0].x}Z`;
        paths.push(svg("path", { class: `area ${series.colour}`, d: area }));
      }
      paths.push(svg("path", { class: `series ${series.colour}`, d: line }));
    }
  }
  return paths;
}

function eventMarker(event, axes) {
  const circle = svg("circle", { cx: axes.x(event.time), cy: axes.top - 7, r: 3 });
  return svg("g", { class: `marker ${event.kind}-event` }, axes.verticalLine(event.time), circle);
}

function distanceToPointer(time, axes) {
  return Math.abs(axes.x(time) - pointer.x);
}

/** The point nearest to the pointer, in whichever chart that is, or else the latest point. */
function pointInFocus(axes) {
  if (!pointer) return chartData.points.at(-1);
  const distance = (point) => distanceToPointer(point.time, axes);
  return chartData.points.toSorted((a, b) => distance(a) - distance(b))[0];
}

/** The title, and a legend with the value of each series at `point`. */
function chartCaption(chart, point) {
  const legend = chart.series.map(({ field, label, colour }) => {
    const value = point ? chart.format(point[field]) : "–";
    return html("span.row.small", html(`span.dot.${colour}`), html("span.muted", label), value);
  });
  const time = pointer && point && html("time", formatTime(point.time));
  return html("figcaption.row", html("h3", chart.title), time, legend);
}

/** The messages of the events near the pointer, or null if there are none in this figure. */
function eventTooltip(figure, axes) {
  if (pointer?.figure !== figure) return null;
  const isNear = (event) => distanceToPointer(event.time, axes) < TOOLTIP_REACH_PX;
  const events = chartData.events.filter(isNear).slice(-TOOLTIP_EVENTS);
  if (events.length === 0) return null;
  const line = (event) => html("p", html("time", `${formatTime(event.time)} `), event.message);
  return html("div.tip.card.small", events.map(line));
}

function drawChart(chart, figure) {
  const axes = new Axes(chart, figure);
  const point = pointInFocus(axes);
  const plot = svg(
    "svg",
    { role: "img", "aria-label": chart.title },
    valueGrid(chart, axes),
    timeLabels(axes),
    chartData.events.map((event) => eventMarker(event, axes)),
    seriesPaths(chart, axes),
    pointer && point && axes.verticalLine(point.time, { class: "cursor" }),
  );
  patch(figure, flatten([chartCaption(chart, point), plot, eventTooltip(figure, axes)]));
}

function drawCharts() {
  for (const [index, chart] of CHARTS.entries()) {
    drawChart(chart, byId("charts").children[index]);
  }
}

function createFigure() {
  const figure = html("figure.card", html("figcaption"), svg("svg", {}));
  figure.onpointermove = (event) => {
    const { left } = figure.querySelector("svg").getBoundingClientRect();
    pointer = { figure, x: event.clientX - left };
    drawCharts();
  };
  figure.onpointerleave = () => {
    pointer = null;
    drawCharts();
  };
  return figure;
}

// Polling.

/** GET a route of the admin API. A refusal is thrown as an Error with the HTTP `status`. */
async function get(path, query = {}) {
  const response = await fetch(`api/serve/${path}?${new URLSearchParams(query)}`, {
    headers: { authorization: `Bearer ${sessionStorage.token}` },
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  if (!response.ok) {
    const error = new Error(await response.text());
    error.status = response.status;
    throw error;
  }
  return response.json();
}

/** Fetch all that the page shows. Without a valid selection, that is the first app's ingress. */
async function fetchState() {
  const [status, events, errors] = await Promise.all([
    get("applications/"),
    get("events", { limit: FETCHED_EVENTS }),
    get("errors"),
  ]);
  const apps = Object.values(status.applications);
  const app = apps.find(({ name }) => name === selection.app) ?? apps[0];
  const deployment = app && selectedDeploymentOf(app);
  const seconds = Number(byId("range").value);
  let timeline = null;
  if (deployment) {
    timeline = await get("timeline", { app: app.name, deployment: deployment.name, seconds });
  }
  return { status, events, errors, apps, app, deployment, seconds, timeline };
}

function selectedDeploymentOf(app) {
  const named = (name) => deploymentsOf(app).find((deployment) => deployment.name === name);
  return named(selection.deployment) ?? named(app.ingress);
}

function draw({ status, events, errors, apps, app, deployment, seconds, timeline }) {
  byId("version").textContent = `${status.version} · ${status.address}`;
  byId("page").hidden = false;
  byId("empty").hidden = apps.length > 0;
  byId("deployment").hidden = !deployment;
  showApps(apps, deployment);
  showNodes(status.nodes, apps);
  showEvents(events);
  showErrors(errors);
  if (!deployment) return;

  showTitle(app, deployment);
  showFigures(deployment);
  showNotice(app, deployment);
  showRollout(app);
  const chartEvents = events
    .filter((event) => event.time > timeline.now - seconds)
    .filter((event) => event.app === null || event.app === app.name)
    .filter((event) => event.deployment === null || event.deployment === deployment.name);
  chartData = { ...timeline, seconds, events: chartEvents };
  drawCharts();
}

/** `state` is LIVE, LOCKED or DISCONNECTED. */
function showConnection(state) {
  byId("connection").textContent = state.label;
  byId("connection").className = `badge ${state.colour}`;
  byId("lost").hidden = state !== DISCONNECTED;
  byId("login").hidden = state !== LOCKED;
  byId("refused").hidden = !sessionStorage.token;
  if (state === LOCKED) byId("page").hidden = true;
}

function showDisconnected() {
  let text = "The controller is not answering.";
  if (lastAnswerTime) text += ` This page shows how things stood at ${formatTime(lastAnswerTime)}.`;
  byId("lost").textContent = `${text} Trying again…`;
  showConnection(DISCONNECTED);
}

/** Fetch and draw now, and then at intervals. A later call, as after a click, takes over. */
async function poll() {
  if (!sessionStorage.token) {
    showConnection(LOCKED);
    return;
  }
  latestPollId += 1;
  const pollId = latestPollId;
  let state = null;
  let failure = null;
  try {
    state = await fetchState();
  } catch (error) {
    failure = error;
  }
  if (pollId !== latestPollId) return;
  if (failure?.status === 401) {
    showConnection(LOCKED);
    return;
  }

  setTimeout(() => {
    if (pollId === latestPollId) poll();
  }, POLL_INTERVAL_MS);
  if (state) {
    lastAnswerTime = Date.now() / 1000;
    showConnection(LIVE);
    draw(state);
  } else if (failure.status !== 404) {
    // A 404 only means that the deployment was deleted between two requests.
    showDisconnected();
  }
}

// Start-up.

/** Move the token out of the address bar, where it could be bookmarked or shared. */
function connectWithTokenFromUrl() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
  poll();
}

function onLogin(event) {
  event.preventDefault();
  sessionStorage.token = byId("token").value.trim();
  poll();
}

function onAppsClick(event) {
  const button = event.target.closest("button");
  if (!button) return;
  selection = { app: button.dataset.app, deployment: button.dataset.deployment };
  sessionStorage.chosen = JSON.stringify(selection);
  poll();
}

function applyTheme() {
  const theme = byId("theme").value;
  localStorage.theme = theme;
  document.documentElement.dataset.theme = theme;
}

byId("charts").append(...CHARTS.map(createFigure));
byId("apps").onclick = onAppsClick;
byId("login").onsubmit = onLogin;
byId("range").onchange = poll;
byId("theme").onchange = applyTheme;
byId("theme").value = localStorage.theme ?? "auto";
window.onresize = drawCharts;
window.onhashchange = connectWithTokenFromUrl;
applyTheme();
connectWithTokenFromUrl();
