// Posts a file to each URL with fetch.

import { readFile } from "node:fs/promises";

const given = process.argv.slice(2);
while (given.length) {
  const [url, file] = given.splice(0, 2);
  console.log(await (await fetch(url, { method: "POST", body: await readFile(file) })).text());
}
