"""The Lua scripts by which Redis changes a store. Each is atomic, and safe to run twice.

At `maxmemory`, Redis refuses a script only if its first write needs memory. So `PUT` begins with
such a write, and the others with a removal.
"""

_PRELUDE = """
local about, owners, values, tokens, live, ended, ended_order = unpack(KEYS, 1, 7)

local function resize(owner, change)
  if change == 0 then return end
  redis.call('HINCRBY', about, 'size', change)
  if tonumber(redis.call('ZINCRBY', owners, change, owner)) <= 0 then
    redis.call('ZREM', owners, owner)
  end
end

local function last_used(id)
  return tonumber(redis.call('ZSCORE', live, id) or '')
end

local function drop(id, owner, owners_live)
  local size = redis.call('HSTRLEN', values, id)
  local dropped = redis.call('HDEL', values, id)
  redis.call('HDEL', tokens, id)
  redis.call('ZREM', live, id)
  redis.call('ZREM', owners_live, id)
  resize(owner, -size)
  return dropped
end

local function forget_end(id)
  redis.call('ZREM', ended_order, id)
  return redis.call('HDEL', ended, id)
end
"""

# Each write has one more key, its owner's `live`, and five arguments.
PUT = f"""{_PRELUDE}
local now, vocabulary = ARGV[1], ARGV[2]
local function write(n) return unpack(ARGV, 5 * n - 2, 5 * n + 2) end

if vocabulary ~= '' and redis.call('ZCARD', live) > 0
    and redis.call('HGET', about, 'vocabulary') ~= vocabulary then
  return 0
end
for n = 1, #KEYS - 7 do
  local id, _, value, _, replaces = write(n)
  local is_retry = last_used(id) == tonumber(now) and redis.call('HGET', values, id) == value
  if last_used(id) ~= tonumber(replaces) and not is_retry then return 0 end
end
for n = 1, #KEYS - 7 do
  local id, owner, value, num_tokens = write(n)
  local before = redis.call('HSTRLEN', values, id)
  redis.call('HSET', values, id, value)
  redis.call('HSET', tokens, id, num_tokens)
  redis.call('ZADD', live, now, id)
  redis.call('ZADD', KEYS[7 + n], now, id)
  resize(owner, #value - before)
  forget_end(id)
end
if vocabulary ~= '' then redis.call('HSET', about, 'vocabulary', vocabulary) end
return 1
"""

END = f"""{_PRELUDE}
local id, owner, expected, reason, max_ended = unpack(ARGV)
if last_used(id) ~= tonumber(expected) then
  -- A router of format 1 that is still running changes sessions, but not their owners' lists.
  redis.call('ZREM', KEYS[8], id)
  if last_used(id) then redis.call('ZADD', KEYS[8], last_used(id), id) end
  return 0
end
drop(id, owner, KEYS[8])
if reason ~= '' then
  redis.call('HSET', ended, id, reason)
  redis.call('ZADD', ended_order, redis.call('HINCRBY', about, 'ended', 1), id)
  for _, oldest in ipairs(redis.call('ZRANGE', ended_order, 0, -1 - max_ended)) do
    forget_end(oldest)
  end
end
return 1
"""

DELETE = f"""{_PRELUDE}
return drop(ARGV[1], ARGV[2], KEYS[8]) + forget_end(ARGV[1])
"""

# Adds to sessions of formats 1 and 2, live or ended, what format 3 keeps about them. Each has one
# more key and two arguments.
UPGRADE = f"""{_PRELUDE}
redis.call('HDEL', about, '')
for n = 1, #KEYS - 7 do
  local id, owner = ARGV[2 * n - 1], ARGV[2 * n]
  local used = redis.call('ZSCORE', live, id)
  if used and redis.call('ZADD', KEYS[7 + n], used, id) == 1 then
    redis.call('ZINCRBY', owners, redis.call('HSTRLEN', values, id), owner)
  elseif redis.call('HEXISTS', ended, id) == 1 then
    redis.call('ZADD', ended_order, 'NX', 0, id)
  end
end
"""

SET_VERSION = """
redis.call('HDEL', KEYS[1], 'version')
redis.call('HSET', KEYS[1], 'version', ARGV[1])
"""
