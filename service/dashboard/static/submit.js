// The form for a new job: uploads what was chosen, then submits.

import { call } from "./api.js";

// A model's folder often holds its weights again in other formats, which the service never reads.
const MODEL_FILE = /(\.(json|txt|model|jinja|safetensors|pt2)|\/(LICENSE|NOTICE)(\.md)?)$/i;
const HIDDEN_FILE = /\/\./;

export function prepareForm(form) {
  const sources = [...form.querySelectorAll(".source")];
  const [problem, button] = [form.querySelector("[role=alert]"), form.querySelector("button")];
  let attempt;
  form.onchange = () => {
    sources.forEach(showChosenInput);
    // Sending the same form again, after a lost answer, must not start a second job.
    attempt = crypto.getRandomValues(new Uint32Array(4)).join("-");
  };
  form.onchange();
  form.onsubmit = async (event) => {
    event.preventDefault();
    problem.hidden = button.disabled = true;
    try {
      const request = readOptions(form);
      for (const source of sources) request[source.dataset.role] = await reference(source, form);
      const headers = { "Content-Type": "application/json", "Idempotency-Key": attempt };
      const job = await call("POST", "v1/jobs", { body: JSON.stringify(request), headers });
      location.hash = `#/jobs/${JSON.parse(job).id}`;
    } catch (error) {
      problem.textContent = error.message;
      problem.hidden = button.disabled = false;
    }
  };
}

function showChosenInput(source) {
  for (const input of source.querySelectorAll("input")) {
    input.hidden = input.disabled = input.dataset.for !== source.querySelector("select").value;
  }
}

// Values stay text. The service converts and checks them.
function readOptions(form) {
  const options = {};
  for (const { name, value, dataset } of form.querySelectorAll("[name]")) {
    const text = value.trim();
    if (!text) continue;
    if ("json" in dataset) options[name] = readJson(name, text);
    else if ("lines" in dataset) options[name] = text.split(/\s*\n\s*/);
    else options[name] = text;
  }
  return options;
}

function readJson(name, text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} must be JSON. ${error.message}`);
  }
}

async function reference(source, form) {
  const [select, input] = [source.querySelector("select"), source.querySelector("input:enabled")];
  if (!input) return select.value || undefined;
  if (!input.files) return input.value.trim();
  const asset = await upload(source.dataset.kind, [...input.files], form);
  // If the job is then refused, the next try needs no upload.
  select.querySelector("optgroup").prepend(new Option(asset.name, asset.id));
  select.value = asset.id;
  showChosenInput(source);
  return asset.id;
}

async function upload(kind, files, form) {
  const body = new FormData();
  for (const file of files) {
    const path = file.webkitRelativePath;
    const unread = HIDDEN_FILE.test(path) || (kind === "model" && !MODEL_FILE.test(path));
    if (!path || !unread) body.append("file", file, path || file.name);
  }
  if (!body.has("file")) throw new Error(`That folder holds no ${kind}.`);
  const [bar, status] = [form.querySelector("progress"), form.querySelector("output")];
  bar.hidden = false;
  status.value = `Uploading the ${kind}`;
  try {
    const onProgress = (share) => (bar.value = share);
    return JSON.parse(await call("POST", `v1/${kind}s`, { body, onProgress }));
  } finally {
    bar.hidden = true;
    status.value = "";
  }
}
