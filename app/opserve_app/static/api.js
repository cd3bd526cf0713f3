// Calls the public API, and asks for the key when the server wants one.

import { $ } from "./dom.js";
import { checkReadable } from "./files.js";

const KEY = "opserve-api-key";
const PASSING_FAILURES = [401, 408, 429]; // and all from 500

let asking = null;
export const storedKey = () => sessionStorage.getItem(KEY);

/** Resolves to whether there is a key to try in place of `rejected`. */
async function askForKey(rejected) {
  if (storedKey() && storedKey() !== rejected) return true; // another request has asked since
  const [dialog, box] = [$("#key-dialog"), $("#key-dialog input")];
  asking ??= new Promise((resolve) => {
    sessionStorage.removeItem(KEY);
    $("#key-dialog p").textContent = rejected ? "That key was not accepted." : "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(KEY, box.value.trim());
      box.value = "";
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return asking;
}

// Unlike fetch, XMLHttpRequest tells how far an upload has come.
function send(path, body, key, { signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(body ? "POST" : "GET", path);
    request.responseType = "blob";
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onload = request.onerror = () => resolve(request);
    request.onabort = () => reject(signal?.reason);
    signal?.addEventListener("abort", () => request.abort());
    request.send(body);
  });
}

/**
 * Resolves to the reply's Blob. `watch` may have a `signal` and an `onProgress`.
 * A failure has the server's `message`, `code` and `field`, and `isFinal` if asking again cannot help.
 */
export async function call(path, body, watch = {}) {
  const files = (body instanceof FormData ? [...body.values()] : [body]).filter((part) => part instanceof Blob);
  const checkFiles = () => Promise.all(files.map(checkReadable));
  await checkFiles();
  const key = storedKey();
  const { status, response } = await send(path, body, key, watch);
  if (status === 200) return response;
  if (status === 0) {
    await checkFiles();
    throw new Error("The server did not answer.");
  }
  if (status === 401 && (await askForKey(key))) return call(path, body, watch);
  const ours = response.type === "application/json";
  const failure = ours ? JSON.parse(await response.text()) : { error: `The server answered ${status}.` };
  throw Object.assign(new Error(failure.error), failure, { isFinal: status < 500 && !PASSING_FAILURES.includes(status) });
}

export const callForJson = async (...given) => JSON.parse(await (await call(...given)).text());
