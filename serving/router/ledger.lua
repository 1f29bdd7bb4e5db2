-- Applies one router's changes to the queues and holds, and grants it the slots that are its due.
-- ARGV[1] is the JSON that Ledger._exchange builds.
local call = cjson.decode(ARGV[1])
local now = tonumber(redis.call('TIME')[1])
local LEASES, SUSPECT, TURN = 'fleetops:leases', 'fleetops:suspect:', 'fleetops:turn:'
local replies = {}

local function keep(key, ticket, order)
  redis.call('ZADD', key, order, ticket)
  redis.call('ZADD', LEASES, now + call.lease_s, key .. ' ' .. ticket)
end

local function drop(key, ticket)
  redis.call('ZREM', key, ticket)
  redis.call('ZREM', LEASES, key .. ' ' .. ticket)
end

-- Ties go round, so that an idle fleet uses all of its replicas.
local function least_busy(replicas, turn)
  local best
  for offset = 1, #replicas do
    local replica = replicas[(turn + offset) % #replicas + 1]
    if replica.held < replica.target.slots and (not best or replica.held < best.held) then
      best = replica
    end
  end
  return best
end

local function grant(fleet)
  local replicas, free = {}, 0
  for _, target in ipairs(cjson.decode(redis.call('GET', call.rotation .. fleet) or '[]')) do
    if redis.call('EXISTS', SUSPECT .. target.replica_id) == 0 then
      local held = redis.call('ZCARD', call.holds .. target.replica_id)
      table.insert(replicas, {target = target, held = held})
      free = free + math.max(0, target.slots - held)
    end
  end
  if free == 0 then return end
  -- Other routers' tickets near the head keep their slots, until those routers call.
  for _, ticket in ipairs(redis.call('ZRANGE', call.queue .. fleet, 0, free - 1)) do
    if ticket:sub(1, #call.router) == call.router then
      local replica = least_busy(replicas, redis.call('INCR', TURN .. fleet))
      replica.held = replica.held + 1
      drop(call.queue .. fleet, ticket)
      keep(call.holds .. replica.target.replica_id, ticket, 0)
      table.insert(replies, {ticket, cjson.encode(replica.target)})
    end
  end
end

for _, place in ipairs(call.renew) do keep(unpack(place)) end
for _, place in ipairs(call.drop) do drop(unpack(place)) end
for _, lease in ipairs(redis.call('ZRANGEBYSCORE', LEASES, '-inf', now)) do
  drop(lease:match('(%S+) (%S+)'))
end
for _, replica_id in ipairs(call.suspect) do
  redis.call('SET', SUSPECT .. replica_id, 1, 'EX', call.suspect_s)
end
for _, place in ipairs(call.join) do
  if redis.call('ZCARD', place[1]) < call.queue_limit then
    keep(unpack(place))
  else
    table.insert(replies, {place[2], ''})
  end
end
for _, fleet in ipairs(call.waiting) do grant(fleet) end
return replies
