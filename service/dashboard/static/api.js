// Calls to the service. Paths are relative, so that it may be mounted under a prefix.

export class Refusal extends Error {
  constructor(status, text) {
    super(detail(status, text));
    this.status = status;
  }
}

function detail(status, text) {
  if (!status) return "The service cannot be reached.";
  try {
    return JSON.parse(text).detail;
  } catch {
    return `The service answered ${status}.`;
  }
}

// XMLHttpRequest, since fetch cannot tell how far an upload has come.
export function call(method, path, { body, headers = {}, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    if (sessionStorage.secret) request.setRequestHeader("Authorization", `Bearer ${sessionStorage.secret}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onloadend = () =>
      request.status >= 200 && request.status < 300
        ? resolve(request.responseText)
        : reject(new Refusal(request.status, request.responseText));
    request.send(body);
  });
}

export const hasKey = () => Boolean(sessionStorage.secret);

// The session is a read-only cookie, with which plain links can download.
export async function signIn(key) {
  if (!/^[!-~]+$/.test(key)) throw new Error("That is not a key. Copy it again.");
  sessionStorage.secret = key;
  try {
    await call("POST", "v1/session");
  } catch (error) {
    delete sessionStorage.secret;
    throw error;
  }
}

export async function signOut() {
  await call("DELETE", "v1/session");
  delete sessionStorage.secret;
}
