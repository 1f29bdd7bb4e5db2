-- Applies one router's changes, hands out the slots that are free, and returns a link.Reply.
local STATE, EVIDENCE = 'fleetops:state', 'fleetops:evidence'
local SILENCE_S, HEARTBEAT_S, UNREACHABLE_S = 1.5, 1, 2
local state = redis.call('HMGET', STATE, 'called_at', 'back_at', 'version', 'expected', 'returned')
local back_at, version = tonumber(state[2]) or now, tonumber(state[3]) or 0
local expected, returned = tonumber(state[4]) or 0, tonumber(state[5]) or 0

-- Routers call several times a second, so a silence was Redis's own, and nobody has died of it.
if now - (tonumber(state[1]) or 0) > SILENCE_S then
  back_at, expected, returned = now, 0, 0
  for _, router in ipairs(redis.call('ZRANGEBYSCORE', ROUTERS, '-inf', now + HEARTBEAT_S)) do
    redis.call('ZADD', ROUTERS, now + HEARTBEAT_S, router)
  end
  redis.call('HSET', STATE, 'back_at', now, 'expected', 0, 'returned', 0)
end
redis.call('HSET', STATE, 'called_at', now)

if call.registration then
  forget(call.registration.replaces)
  expected, returned = math.max(expected, call.registration.routers), returned + 1
  -- What it last knew will do until the control loop is back too.
  for id, rotation in pairs(call.registration.rotations) do redis.call('HSETNX', ROTATIONS, id, rotation) end
  version = redis.call('HINCRBY', STATE, 'version', 1)
  redis.call('HSET', STATE, 'expected', expected, 'returned', returned)
elseif not redis.call('ZSCORE', ROUTERS, call.router) then
  return '{"forgotten":true}'
end
redis.call('ZADD', ROUTERS, now + call.lease_s, call.router)

for name, amount in pairs(call.changes) do add(call.router, name, amount) end
for key, tokens in pairs(call.spent) do spend('tokens ' .. key, tokens) end
for _, number in ipairs(call.leave) do dequeue(call.router, number) end
for _, id in ipairs(call.unreachable) do redis.call('ZADD', MARKS, now + UNREACHABLE_S, 'unreachable ' .. id) end
if call.heartbeat then
  for _, router in ipairs(redis.call('ZRANGEBYSCORE', ROUTERS, '-inf', now)) do forget(router) end
  redis.call('ZREMRANGEBYSCORE', MARKS, '-inf', now)
end
if ARGV[2] ~= '' then redis.call('PUBLISH', EVIDENCE, ARGV[2]) end
read_marks()

local delivered = redis.call('LRANGE', INBOX .. call.router, 0, -1)
if delivered[1] then
  redis.call('DEL', INBOX .. call.router)
  answers = delivered
end

-- After an outage, slots that look free may be held by a router that has yet to say so.
local granting = returned >= expected or now > back_at + HEARTBEAT_S
if call.leaving then forget(call.router) end
if granting then
  for _, id in ipairs(call.fleets) do serve(id) end
end
for _, ticket in ipairs(call.join) do join(ticket, granting) end
save_counts()
save_minutes()

local reply = {'"answers":[' .. table.concat(answers, ',') .. ']'}
if call.heartbeat then
  table.insert(reply, string.format('"routers":%d,"marks":%s', redis.call('ZCARD', ROUTERS), cjson.encode(marks)))
end
if version ~= call.version then
  local stored, rotations = redis.call('HGETALL', ROTATIONS), {}
  for i = 1, #stored, 2 do table.insert(rotations, cjson.encode(stored[i]) .. ':' .. stored[i + 1]) end
  table.insert(reply, string.format('"version":%d,"rotations":{%s}', version, table.concat(rotations, ',')))
end
return '{' .. table.concat(reply, ',') .. '}'
