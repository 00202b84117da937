// Chooses the view from the address, keeps it fresh, and acts on its buttons.

import { call, hasKey, signIn, signOut } from "./api.js";
import { patch } from "./patch.js";
import { prepareForm } from "./submit.js";

const REFRESH_MS = 1000;
const [PAGE, LONGEST_LIST] = [50, 1000];
const element = (id) => document.getElementById(id);
const [view, list, dialog] = ["view", "list", "sign-in"].map(element);
const [outage, refusal] = ["outage", "refusal"].map(element);

const hidden = new Set(); // the jobs that are left out of the comparison
let listed = PAGE;
let shownPath = null;
let latest = 0;

function viewPath() {
  const job = location.hash.match(/^#\/jobs\/(\w+)$/);
  if (job) return `dashboard/jobs/${job[1]}`;
  if (location.hash === "#/new") return "dashboard/new";
  return `dashboard/compare?${new URLSearchParams([...hidden].map((id) => ["hide", id]))}`;
}

async function showList() {
  patch(list, await call("GET", `dashboard/list?limit=${listed}`));
  if (!location.hash.slice(2)) location.replace(list.querySelector("a")?.hash ?? "#/new");
  for (const entry of list.querySelectorAll("a")) {
    if (entry.hash === location.hash) entry.setAttribute("aria-current", "page");
  }
}

async function showView() {
  const path = viewPath();
  if (path === shownPath && !view.querySelector("[data-live]")) return;
  const turn = ++latest;
  const html = await call("GET", path);
  if (turn !== latest || path !== viewPath()) return; // a newer answer is on its way
  patch(view, html);
  shownPath = path;
  if (element("new-job")) prepareForm(element("new-job"));
  document.title = `${view.querySelector("h1").textContent} · qatforge`;
}

async function showUsage() {
  const { workers, tenant } = JSON.parse(await call("GET", "v1/usage"));
  const count = workers === 1 ? "1 worker" : `${workers || "No"} workers`;
  element("usage").textContent = hasKey() ? `${tenant} · ${count}` : count;
  element("sign-out").hidden = !hasKey();
}

// Shows why a piece of work failed, or asks for the key that it lacked.
async function reporting(work, problem) {
  try {
    await work();
    problem.hidden = true;
  } catch (error) {
    if (error.status === 401) return dialog.open || dialog.showModal();
    problem.textContent = error.message;
    problem.hidden = false;
  }
}

const refresh = () =>
  reporting(async () => {
    await showList();
    await Promise.all([showView(), showUsage()]);
  }, outage);

const actions = {
  cancel: (job) => confirm("Cancel this job?") && call("POST", `v1/jobs/${job}/cancel`),
  async delete(job) {
    if (!confirm("Delete this job and its files?")) return;
    await call("DELETE", `v1/jobs/${job}`);
    location.hash = "#/";
  },
  show: (job) => hidden.delete(job) || hidden.add(job),
  more: () => (listed = Math.min(listed + PAGE, LONGEST_LIST)),
};

document.addEventListener("click", ({ target }) => {
  const { action, job } = target.closest("[data-action]")?.dataset ?? {};
  if (!action) return;
  reporting(async () => {
    await actions[action](job);
    await showList();
    await showView();
  }, refusal);
});

dialog.oncancel = (event) => event.preventDefault();
dialog.onsubmit = async (event) => {
  event.preventDefault();
  const [form, notice] = [event.target, dialog.querySelector("[role=alert]")];
  try {
    await signIn(form.elements.key.value.trim());
  } catch (error) {
    notice.textContent = error.message;
    notice.hidden = false;
    return;
  }
  form.reset();
  dialog.close();
  await refresh();
};

element("sign-out").onclick = () => reporting(() => signOut().then(() => location.reload()), refusal);

element("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = (localStorage.theme ?? system) === "dark" ? "light" : "dark";
  document.documentElement.style.colorScheme = localStorage.theme;
};
document.documentElement.style.colorScheme = localStorage.theme ?? "";

addEventListener("hashchange", () => {
  view.replaceChildren();
  shownPath = null;
  refusal.hidden = true;
  refresh();
});

// A new tab has the cookie of another but no key, so it could look and not act. This asks for one.
await reporting(() => call("POST", "v1/session"), outage);
for (;;) {
  if (!document.hidden && !dialog.open) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
