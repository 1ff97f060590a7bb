BEGIN TRANSACTION;
CREATE TABLE endpoints (name TEXT PRIMARY KEY, vocabulary TEXT, size INTEGER);
INSERT INTO "endpoints" VALUES('pipeline','b84e05e836117a0a',216);
CREATE TABLE sessions (
    endpoint TEXT, id TEXT, ended TEXT, last_used REAL, num_tokens INTEGER, history TEXT,
    PRIMARY KEY (endpoint, id)
);
INSERT INTO "sessions" VALUES('pipeline','expired','it was idle for longer than session_lifetime (0.5 s)',NULL,0,NULL);
INSERT INTO "sessions" VALUES('pipeline','raw',NULL,1.79827880067898178105e+09,5,'[[67,68,69,219,157],null]');
INSERT INTO "sessions" VALUES('pipeline','messages',NULL,1.79827880070481848718e+09,27,'[[87,85,71,84,28,223,132,123,130,114,132,227,89,201,67,85,85,75,85,86,67,80,86,28,223,124,124],[{"role":"user","content":"\u017c\u00f3\u0142w"},{"role":"assistant","content":"\ufffd\ufffd"}]]');
CREATE INDEX live_by_age ON sessions (endpoint, last_used) WHERE ended IS NULL;
COMMIT;
PRAGMA user_version = 1;
