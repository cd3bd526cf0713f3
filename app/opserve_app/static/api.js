// Calls the public API, and asks for the key when the server wants one.

import { $ } from "./dom.js";

let asking = null;
const storedKey = () => sessionStorage.getItem("opserve-api-key");

function askForKey() {
  const dialog = $("#key-dialog");
  asking ??= new Promise((resolve) => {
    dialog.querySelector("p").textContent = storedKey() ? "That key was not accepted." : "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      if (dialog.returnValue) sessionStorage.setItem("opserve-api-key", dialog.querySelector("input").value.trim());
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return asking;
}

// Unlike fetch, XMLHttpRequest tells how far an upload has come.
function send(path, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    request.responseType = "blob";
    if (storedKey()) request.setRequestHeader("Authorization", `Bearer ${storedKey()}`);
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = () => reject(new Error("The server did not answer."));
    request.send(body);
  });
}

/** Resolves to the reply's Blob. A failure has the server's `message`, `code` and `field`. */
export async function post(path, body, onProgress) {
  const { status, response } = await send(path, body, onProgress);
  if (status === 200) return response;
  if (status === 401 && (await askForKey())) return post(path, body, onProgress);
  const ours = response.type === "application/json";
  const failure = ours ? JSON.parse(await response.text()) : { error: `The server answered ${status}.` };
  throw Object.assign(new Error(failure.error), failure);
}

export const postForJson = async (...call) => JSON.parse(await (await post(...call)).text());
