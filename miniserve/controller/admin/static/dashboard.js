// The dashboard's entry point: it picks the page for the address, and draws it as data arrives.
//
// A page is a function from the instance's status to elements. It gets any further data from
// `read` in api.js, which keeps that data fresh. The modules, in the folder `dashboard`:
//
//   api.js, token.js            the admin API, and the token for it
//   dom.js, parts.js, format.js elements and text. Users' text enters the page only as text nodes
//   addresses.js, health.js     the URL of each page, and what is wrong with each deployment
//   actions.js                  the buttons that change something, with their confirmation
//   charts.js, timeline.js, errors.js, slowest.js, events.js, logs.js, rollout.js   panels
//   overview.js, application.js, deployment.js, replica.js, request.js, nodes.js    pages

import { addressOf, currentPath } from "./dashboard/addresses.js";
import { forgetAll, forgetUnread, onChange, read } from "./dashboard/api.js";
import { applicationPage } from "./dashboard/application.js";
import { deploymentPage } from "./dashboard/deployment.js";
import { byId, html, keepPlace, show } from "./dashboard/dom.js";
import { errorsPanel } from "./dashboard/errors.js";
import { eventsPanel, readEvents } from "./dashboard/events.js";
import { formatTime } from "./dashboard/format.js";
import { nodesPage } from "./dashboard/nodes.js";
import { overviewPage } from "./dashboard/overview.js";
import { missingPage, pageTitle } from "./dashboard/parts.js";
import { replicaPage } from "./dashboard/replica.js";
import { requestPage, requestSearch } from "./dashboard/request.js";
import { slowestPanel } from "./dashboard/slowest.js";
import { askOtherTabs, getToken, setToken, takeTokenFromAddress } from "./dashboard/token.js";

// For how long after a restart of the controller its charts can have a gap.
const RESTART_NOTICE_S = 900;

const LIVE = { label: "Live", colour: "good" };
const LOCKED = { label: "Locked", colour: "muted" };
const DISCONNECTED = { label: "Disconnected", colour: "bad" };

const SECTIONS = [
  { path: [], label: "Overview", page: overviewPage },
  {
    path: ["errors"],
    label: "Errors",
    page: (status) => [pageTitle(["Errors"]), errorsPanel(status, {})],
  },
  {
    path: ["requests"],
    label: "Requests",
    page: () => [pageTitle(["Requests"], requestSearch()), slowestPanel({}, 30)],
  },
  { path: ["events"], label: "Events", page: () => [pageTitle(["Events"]), eventsPanel({}, 500)] },
  { path: ["nodes"], label: "Nodes", page: nodesPage },
];

function pageAt(path, status) {
  const [section, ...names] = path;
  if (section === "apps" && names.length > 0) return pageInApplication(status, ...names);
  if (section === "requests" && names.length > 0) return requestPage(names[0]);
  const found = SECTIONS.find((one) => one.path[0] === section);
  return found ? found.page(status) : missingPage("There is no such page.");
}

function pageInApplication(status, appName, deploymentName, replicaId) {
  const app = Object.values(status.applications).find(({ name }) => name === appName);
  if (!app) return missingPage(`There is no application ${appName}.`);
  if (deploymentName === undefined) return applicationPage(status, app);
  const deployment = Object.values(app.deployments).find(({ name }) => name === deploymentName);
  if (!deployment) return missingPage(`${appName} has no deployment ${deploymentName}.`);
  if (replicaId === undefined) return deploymentPage(status, app, deployment);
  return replicaPage(app, deployment, replicaId);
}

/** Events are stored, so one from before the controller's start shows that it has restarted. */
function restartNotice(status) {
  const startTime = status.controller_info.start_time_s;
  const isRecent = Date.now() / 1000 - startTime < RESTART_NOTICE_S;
  if (!isRecent || !readEvents().some((event) => event.time < startTime)) return null;
  const text =
    `The controller restarted at ${formatTime(startTime)}. It has no charts, errors or slow ` +
    "requests from before then. The logs and the events are complete.";
  return html("p#restarted.card.busy", text);
}

function sectionLink({ path, label }) {
  const isCurrent = addressOf(...path) === addressOf(...currentPath());
  return html("a", { href: addressOf(...path), "aria-current": isCurrent && "page" }, label);
}

function showConnection(state) {
  show(byId("connection"), state.label);
  byId("connection").className = `badge ${state.colour}`;
  byId("lost").hidden = state !== DISCONNECTED;
  byId("login").hidden = state !== LOCKED;
  byId("refused").hidden = !getToken();
  byId("page").hidden = state === LOCKED;
}

function showDisconnected(answerTime) {
  let text = "The controller is not answering.";
  if (answerTime) text += ` This page shows how things stood at ${formatTime(answerTime)}.`;
  show(byId("lost"), `${text} Trying again…`);
  showConnection(DISCONNECTED);
}

function draw() {
  show(byId("sections"), SECTIONS.map(sectionLink));
  const { value: status, error, answerTime } = getToken() ? read("applications/") : {};
  if (!getToken() || error?.status === 401) {
    show(byId("page"));
    showConnection(LOCKED);
  } else if (error) {
    showDisconnected(answerTime);
  } else if (status) {
    showConnection(LIVE);
  }
  if (status && !byId("page").hidden) {
    keepPlace(() => show(byId("page"), restartNotice(status), pageAt(currentPath(), status)));
    document.title = `${byId("page").querySelector("h1").textContent} · miniserve`;
  }
  forgetUnread();
}

function onNavigation() {
  if (takeTokenFromAddress()) forgetAll();
  show(byId("page"));
  draw();
  window.scrollTo(0, 0);
  byId("page").focus({ preventScroll: true });
}

function connect(token) {
  setToken(token);
  forgetAll();
  draw();
}

function onLogin(event) {
  event.preventDefault();
  connect(byId("token").value);
  byId("token").value = "";
}

function applyTheme() {
  localStorage.theme = byId("theme").value;
  document.documentElement.dataset.theme = byId("theme").value;
}

byId("theme").value = localStorage.theme ?? "auto";
byId("theme").onchange = applyTheme;
byId("login").onsubmit = onLogin;
window.onhashchange = onNavigation;
applyTheme();
onChange(draw);
takeTokenFromAddress();
askOtherTabs(connect);
draw();
