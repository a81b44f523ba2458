-- Adds a batch of turns, as `Store.write` packs it, and gives up the oldest records at each limit.
-- A command costs far more than its arguments do, so each hash and set gets one for the whole batch.
local batch = cmsgpack.unpack(ARGV[1])
local prefix, limits = KEYS[1], batch.limits
local about, totals, stored = prefix .. 'about', prefix .. 'totals', prefix .. 'stored'
local recent, lost = prefix .. 'recent', prefix .. 'lost'

local function plus(packed, more)
  local sums = packed and cmsgpack.unpack(packed) or {}
  for at = 1, #more do
    local value = more[at]
    if value ~= 0 or not sums[at] then sums[at] = (sums[at] or 0) + value end
  end
  return sums
end

local function add(key, field, more)
  redis.call('HSET', key, field, cmsgpack.pack(plus(redis.call('HGET', key, field), more)))
end

local count = tonumber(redis.call('GET', stored)) or 0
local ids, most, lifetime = batch.ids, limits.turns_per_conversation, tostring(limits.seconds)
local before = redis.call('HMGET', totals, unpack(ids))
local texts, rows, times, losses = {}, {}, {}, {}
for at, id in ipairs(ids) do
  local seen, text, more, turns = unpack(batch.conversations[at])
  local sums, list = plus(before[at], more), prefix .. 'turns:' .. id
  texts[2 * at - 1], texts[2 * at] = id, text
  rows[2 * at - 1], rows[2 * at] = id, cmsgpack.pack(sums)
  times[2 * at - 1], times[2 * at] = seen, id
  if more[batch.lost] > 0 or not before[at] then
    losses[#losses + 1] = sums[batch.lost]
    losses[#losses + 1] = id
  end
  if redis.call('RPUSH', list, unpack(turns)) > most then redis.call('LTRIM', list, -most, -1) end
  redis.call('EXPIRE', list, lifetime)
  count = count + math.min(sums[1], most) - math.min(sums[1] - more[1], most)
end
redis.call('HSET', about, unpack(texts))
redis.call('HSET', totals, unpack(rows))
redis.call('ZADD', recent, unpack(times))
if #losses > 0 then redis.call('ZADD', lost, unpack(losses)) end

for _ = 1, 2000 do
  local oldest = redis.call('ZRANGE', recent, 0, 0, 'WITHSCORES')
  local id = oldest[1]
  if not id then count = 0 break end
  if count <= limits.turns and tonumber(oldest[2]) > batch.now - limits.seconds
    and redis.call('ZCARD', recent) <= limits.conversations then break end
  local packed = redis.call('HGET', totals, id)
  local turns = packed and cmsgpack.unpack(packed)[1] or 0
  count = count - math.min(turns, most)
  redis.call('DEL', prefix .. 'turns:' .. id)
  for _, key in ipairs({about, totals}) do redis.call('HDEL', key, id) end
  for _, key in ipairs({recent, lost}) do redis.call('ZREM', key, id) end
end
redis.call('SET', stored, count)

local clients, timeline = prefix .. 'clients:' .. batch.hour, prefix .. 'timeline:' .. batch.hour
for client, more in pairs(batch.clients) do
  local room = redis.call('HLEN', clients) < limits.clients_per_hour
  add(clients, (room or redis.call('HEXISTS', clients, client) == 1) and client or 'other', more)
end
add(timeline, batch.step, batch.all)

local breaks = prefix .. 'breaks:' .. batch.hour
for _, entry in ipairs(batch.breaks) do redis.call('ZADD', breaks, entry[1], entry[2]) end
redis.call('ZREMRANGEBYRANK', breaks, 0, -limits.breaks_per_hour - 1)

for _, key in ipairs({about, totals, stored, recent, lost, clients, timeline, breaks}) do
  redis.call('EXPIRE', key, limits.seconds)
end
