// Shows the server's OpenAPI schema in Swagger UI.

import { withKey } from "./access.js";
import { authorization, getJson } from "./api.js";

const spec = await withKey(() => getJson("openapi.json"));
if (spec) {
  SwaggerUIBundle({
    dom_id: "#swagger",
    // Only the browser knows the address and the path prefix that a proxy gives the server.
    spec: { ...spec, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
    deepLinking: true,
    validatorUrl: null,
    requestInterceptor: (sent) => ({ ...sent, headers: { ...sent.headers, ...authorization() } }),
    showMutatedRequest: false, // It would put the key on the screen.
  });
}
