// Each second, ask the admin API and draw its answers. Text enters the page only as text nodes.

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
const SVG = "http://www.w3.org/2000/svg";
const TONES = {
  RUNNING: "good", HEALTHY: "good", ALIVE: "good", STOPPING: "muted",
  UNHEALTHY: "bad", DEPLOY_FAILED: "bad", UNREACHABLE: "bad",
};
// A series is its field in the timeline, its label and its colour. The first is filled.
const CHARTS = [
  { title: "Load", format: number, series: [["load", "in flight", "blue"], ["queued", "queued", "busy"]] },
  { title: "Replicas", format: number, steps: true, series: [["ready", "ready", "good"], ["target", "target", "muted"]] },
  { title: "Latency", format: duration, least: 0.01, series: [["p50_s", "p50", "blue"], ["p99_s", "p99", "violet"]] },
  { title: "Requests a second", format: number, series: [["rps", "all", "blue"], ["error_rps", "errors", "bad"]] },
];

const $ = (id) => document.getElementById(id);
let chosen = JSON.parse(sessionStorage.chosen ?? "{}");
let plotted = { now: 0, seconds: 60, points: [], events: [] };
let pointer = null;
let heardAt = null;
let latestPoll = 0;

// Words and elements.

function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${+(seconds * 1000).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`;
}

const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
const tone = (state) => TONES[state] ?? "busy";
const words = (state) => state[0] + state.slice(1).toLowerCase().replaceAll("_", " ");
const running = (deployment) => deployment.replicas.filter((one) => one.state === "RUNNING");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

/** `html("p.muted.small", ...children)` */
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") }, children);
}

const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
const set = (node, attributes) => fill(node, attributes, []);
const badge = (state) => html(`span.badge.${tone(state)}`, words(state));

function bar(...parts) {
  return html("div.bar", parts.map(([share, colour]) => {
    const part = html(`span.${colour}`);
    part.style.width = `${100 * share}%`;
    return part;
  }));
}

/** Change only what differs, so that focus, selected text and open tracebacks stay. */
function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(child);
    if (old.open && !old.dataset.key && child.tagName === "DETAILS") child.open = true;
    if (old.isEqualNode(child)) return;
    const isSameShell = old.cloneNode().isEqualNode(child.cloneNode());
    if (isSameShell) patch(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const show = (id, ...children) => patch($(id), children.flat().filter(Boolean));

// Panels.

function showApps(apps, current) {
  const choice = (app, one) => set(
    html("button.row",
      set(html(`span.dot.${tone(one.status)}`), { title: words(one.status) }),
      html("span", one.name),
      html("span.end.muted.small", `${running(one).length}/${one.target_num_replicas}`)),
    { "aria-current": one === current, "data-app": app.name, "data-deployment": one.name },
  );
  show("apps", apps.map((app) => html("div.card",
    html("div.row", html("h3", app.name), html("span.end", badge(app.status))),
    html("p.muted.small", `version ${app.version}${app.route_prefix ? ` at ${app.route_prefix}` : ""}`),
    Object.values(app.deployments).map((one) => choice(app, one)),
  )), !apps.length && html("p.muted", "None"));
}

function showNodes(nodes, apps) {
  const replicas = apps.flatMap((app) => Object.values(app.deployments)).flatMap((one) => one.replicas)
    .sort((a, b) => a.replica_id.localeCompare(b.replica_id, "en", { numeric: true }));
  const chips = (name) => html("div.row.wrap", replicas.filter((one) => one.node_id === name).map((one) => set(
    html(`span.chip.${tone(one.state)}`, one.replica_id),
    { title: `${words(one.state)}, version ${one.version}, pid ${one.pid ?? "unknown"}` },
  )));
  const reserved = (node, kind) => {
    const total = node.resources[kind], used = total - (node.free[kind] ?? 0);
    return total ? [bar([used / total, "blue"]), html("p.muted.small", `${number(used)} of ${number(total)} ${kind} reserved`)] : [];
  };
  show("nodes", Object.entries(nodes).map(([name, node]) => html("div.card",
    html("div.row", html("h3", name), html("span.end", badge(node.status))),
    reserved(node, "CPU"), reserved(node, "GPU"), chips(name),
  )), replicas.some((one) => !one.node_id) && html("div.card", html("h3", "Waiting for a node"), chips(null)));
}

function showDeployment(app, deployment) {
  const { recent, target_num_replicas: target } = deployment;
  show("title",
    html("div.row.wrap", html("h1", html("span.muted", `${app.name} / `), deployment.name), badge(deployment.status)),
    html("p.muted", `Why ${target} ${target === 1 ? "replica" : "replicas"}: ${deployment.why}`));
  show("figures", [
    ["Replicas ready", `${running(deployment).length} / ${target}`],
    ["Running", number(deployment.running)],
    ["Queued", number(deployment.queued), deployment.queued && ".busy"],
    ["Requests / s", number(recent.rps)],
    ["Errors / s", number(recent.error_rps), recent.error_rps && ".bad"],
    ["Latency p50", duration(recent.p50_s)],
    ["Latency p99", duration(recent.p99_s)],
  ].map(([label, value, colour]) => html("div", html("dt", label), html(`dd${colour || ""}`, value))));

  const [headline, ...rest] = app.message.split("\n");
  const colour = tone(app.status) === "bad" ? "bad" : "busy";
  show("notice", headline && (rest.length
    ? html(`details.card.${colour}`, html("summary", headline), html("pre", rest.join("\n")))
    : html(`p.card.${colour}`, headline)));
}

function showUpdate(app) {
  const progress = (one) => {
    const share = (state) => one.replicas.filter((it) => it.version === one.version && it.state === state).length
      / Math.max(1, one.target_num_replicas);
    return html("div",
      bar([share("RUNNING"), "violet"], [share("STARTING"), "busy"]),
      html("p.muted.small", `${one.name}: ${one.message.split("\n")[0]}`));
  };
  const updating = Object.values(app.deployments).filter((one) => one.status === "UPDATING");
  const verb = app.deploys.at(-1).outcome === "rolled_back" ? "Rolling back to" : "Deploying";
  const title = app.status === "DELETING" ? "Deleting" : `${verb} version ${app.version}`;
  show("update", updating.length && html("div.card", html("h3", title), updating.map(progress)));
}

function showEvents(events) {
  show("events", events.slice(-100).reverse().map((event) => html("li.row",
    html("time", clock(event.time)),
    set(html(`span.dot.${event.kind}-event`), { title: event.kind }),
    html("span", html("span.muted", `${event.deployment ?? event.app ?? "cluster"} `), event.message),
  )), !events.length && html("li.muted", "None yet."));
}

function showErrors(errors) {
  const groups = Map.groupBy(errors.toReversed(), (one) => `${one.app}/${one.deployment}\n${one.traceback}`);
  const opened = new Set([...$("errors").querySelectorAll("[open]")].map((one) => one.dataset.key));
  show("errors", [...groups].map(([key, same]) => {
    const [last] = same, lines = last.traceback.trimEnd().split("\n");
    const after = lines.slice(lines.findLastIndex((line) => line.startsWith("  File ")) + 1);
    const headline = (after.find((line) => /^\S/.test(line)) ?? lines[0]).slice(0, 200);
    const details = html("details",
      html("summary", html("time", `${clock(last.time)} `), html("span.bad", headline),
        same.length > 1 && html("span.muted", ` × ${same.length}`)),
      html("p.muted.small", `${last.app} / ${last.replica_id} · request ${last.request_id}`),
      html("pre", last.traceback));
    details.open = opened.has(key);
    return set(details, { "data-key": key });
  }), !errors.length && html("p.muted", "No handler has raised an exception."));
}

// Charts.

/** A step of 1, 2 or 5 times a power of ten, of which about four reach `top`. */
function gridStep(top) {
  const power = 10 ** Math.floor(Math.log10(top / 4));
  return power * [1, 2, 5, 10].find((factor) => power * factor * 4 >= top);
}

/** Runs of [x, y]. A second without a value breaks the line. */
function runs(points, field, x, y) {
  const found = [[]];
  for (const point of points) {
    if (point[field] === null) found.push([]);
    else found.at(-1).push([x(point.time).toFixed(1), y(point[field]).toFixed(1)]);
  }
  return found.filter((run) => run.length);
}

function drawChart(chart, figure) {
  const { now, seconds, points, events } = plotted;
  const box = figure.querySelector("svg").getBoundingClientRect();
  const left = 50, right = box.width - 4, top = 12, bottom = box.height - 20;
  const highest = Math.max(chart.least ?? 2.1, ...points.flatMap((point) => chart.series.map(([field]) => point[field])));
  const step = gridStep(highest), rows = Math.ceil(highest / step);
  const x = (time) => right - (right - left) * (now - time) / seconds;
  const y = (value) => bottom - (bottom - top) * value / (rows * step);
  const upright = (at, attributes) => svg("line", { x1: at, x2: at, y1: top - 4, y2: bottom, ...attributes });

  const grid = [];
  for (let row = 0; row <= rows; row++) {
    const level = Math.round(y(row * step)) + 0.5;
    grid.push(svg("line", { class: "grid", x1: left, x2: right, y1: level, y2: level }),
      svg("text", { x: left - 6, y: level + 4, "text-anchor": "end" }, chart.format(row * step)));
  }
  const gap = seconds / (seconds === 60 ? 4 : 5);
  for (let time = Math.floor(now / gap) * gap; x(time) > left + 10; time -= gap) {
    const label = clock(time).slice(0, gap < 60 ? 8 : 5);
    if (x(time) < right - 24) grid.push(svg("text", { x: x(time), y: bottom + 16, "text-anchor": "middle" }, label));
  }

  const lines = chart.series.map(([field, , colour], index) => runs(points, field, x, y).map((run) => {
    const d = `M${run[0]}` + run.map(([across, up]) => chart.steps ? `H${across}V${up}` : `L${across},${up}`).join("");
    return [
      !index && svg("path", { class: `area ${colour}`, d: `${d}V${bottom}H${run[0][0]}Z` }),
      svg("path", { class: `series ${colour}`, d }),
    ];
  })).reverse().flat(2);
  const markers = events.map((event) => svg("g", { class: `marker ${event.kind}-event` },
    upright(x(event.time)), svg("circle", { cx: x(event.time), cy: top - 7, r: 3 })));

  // Every chart follows the pointer, so that one moment can be read across them.
  const away = (one) => Math.abs(x(one.time) - pointer.x);
  const point = pointer ? points.toSorted((a, b) => away(a) - away(b))[0] : points.at(-1);
  const near = pointer?.figure === figure ? events.filter((event) => away(event) < 6).slice(-6) : [];
  const cursor = pointer && point && upright(x(point.time), { class: "cursor" });
  patch(figure, [
    html("figcaption.row", html("h3", chart.title), cursor && html("time", clock(point.time)),
      chart.series.map(([field, label, colour]) => html("span.row.small",
        html(`span.dot.${colour}`), html("span.muted", label), point ? chart.format(point[field]) : "–"))),
    svg("svg", { role: "img", "aria-label": chart.title }, grid, markers, lines, cursor),
    near.length && html("div.tip.card.small", near.map((event) => html("p", html("time", `${clock(event.time)} `), event.message))),
  ].filter(Boolean));
}

function drawCharts() {
  CHARTS.forEach((chart, index) => drawChart(chart, $("charts").children[index]));
}

// Asking the controller.

async function get(path, query = {}) {
  const response = await fetch(`api/serve/${path}?${new URLSearchParams(query)}`, {
    headers: { authorization: `Bearer ${sessionStorage.token}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.json();
}

async function ask() {
  const [status, events, errors] = await Promise.all([get("applications/"), get("events", { limit: 1000 }), get("errors")]);
  const apps = Object.values(status.applications);
  const app = apps.find((one) => one.name === chosen.app) ?? apps[0];
  const named = (name) => Object.values(app?.deployments ?? {}).find((one) => one.name === name);
  const deployment = named(chosen.deployment) ?? named(app?.ingress);
  const seconds = Number($("range").value);
  const timeline = deployment && await get("timeline", { app: app.name, deployment: deployment.name, seconds });
  return { status, events, errors, apps, app, deployment, seconds, timeline };
}

function draw({ status, events, errors, apps, app, deployment, seconds, timeline }) {
  $("version").textContent = `${status.version} · ${status.address}`;
  $("page").hidden = false;
  $("empty").hidden = apps.length > 0;
  $("deployment").hidden = !deployment;
  showApps(apps, deployment);
  showNodes(status.nodes, apps);
  showEvents(events);
  showErrors(errors);
  if (!deployment) return;
  showDeployment(app, deployment);
  showUpdate(app);
  const marked = events.filter((event) => event.time > timeline.now - seconds
    && [null, app.name].includes(event.app) && [null, deployment.name].includes(event.deployment));
  plotted = { ...timeline, seconds, events: marked };
  drawCharts();
}

function showConnection(text, colour) {
  Object.assign($("connection"), { textContent: text, className: `badge ${colour}` });
  $("lost").hidden = text !== "Disconnected";
  $("login").hidden = text !== "Locked";
  $("page").hidden ||= text === "Locked";
  $("refused").hidden = !sessionStorage.token;
}

async function poll() {
  if (!sessionStorage.token) return showConnection("Locked", "muted");
  const mine = ++latestPoll;
  const answer = await ask().catch((error) => error);
  if (mine !== latestPoll) return; // A click has asked a newer question.
  if (answer.status === 401) return showConnection("Locked", "muted");
  setTimeout(() => mine === latestPoll && poll(), POLL_MS);
  if (!(answer instanceof Error)) {
    heardAt = Date.now() / 1000;
    showConnection("Live", "good");
    draw(answer);
  } else if (answer.status !== 404) { // That is a deployment deleted between two questions.
    const stale = heardAt ? ` This page shows how things stood at ${clock(heardAt)}.` : "";
    $("lost").textContent = `The controller is not answering.${stale} Trying again…`;
    showConnection("Disconnected", "bad");
  }
}

/** The token leaves the address bar, where it would be bookmarked or shared. */
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
  poll();
}

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.theme = $("theme").value;
}

$("charts").append(...CHARTS.map(() => {
  const figure = html("figure.card", html("figcaption"), svg("svg", {}));
  figure.onpointermove = (event) => {
    pointer = { figure, x: event.clientX - figure.querySelector("svg").getBoundingClientRect().left };
    drawCharts();
  };
  figure.onpointerleave = () => {
    pointer = null;
    drawCharts();
  };
  return figure;
}));
$("apps").onclick = (event) => {
  chosen = { ...(event.target.closest("button")?.dataset ?? chosen) };
  sessionStorage.chosen = JSON.stringify(chosen);
  poll();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  poll();
};
$("range").onchange = poll;
$("theme").onchange = applyTheme;
$("theme").value = localStorage.theme ?? "auto";
window.onresize = drawCharts;
window.onhashchange = takeToken;
applyTheme();
takeToken();
