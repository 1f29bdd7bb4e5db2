-- A fleet's one queue. It has a lane for each key, and retries have lanes of their own, so that a request
-- that waits for another replica blocks no others.
local LANES_COMPARED = 64
local answers, listening = {}, {[call.router] = true}

local function answer(ticket, outcome, amount)
  if ticket.router == call.router then
    answers[#answers + 1] = {ticket.number, outcome, amount}
  else
    redis.call('RPUSH', ROUTER_INBOX .. ticket.router, cmsgpack.pack({ticket.number, outcome, amount}))
  end
end

local function lane_of(ticket) return ticket.fleet .. ' ' .. ticket.key .. ' ' .. ticket.tried end

local function enqueue(ticket)
  local lane, arrived_at = lane_of(ticket), now - ticket.waited_s
  redis.call('HSET', ROUTER_TICKETS .. ticket.router, ticket.number, cmsgpack.pack(ticket))
  redis.call('ZADD', LANE .. lane, arrived_at, string.format('%s %d', ticket.router, ticket.number))
  redis.call('ZADD', LANE_TURNS .. ticket.fleet, 'NX', arrived_at, lane)
  -- A retry is never displaced.
  if ticket.tried == '' then redis.call('ZINCRBY', LANE_LENGTHS .. ticket.fleet, 1, lane) end
  add(nil, 'queued ' .. ticket.fleet, 1)
end

local function dequeue(router, number)
  local stored = redis.call('HGET', ROUTER_TICKETS .. router, number)
  if not stored then return end
  local ticket = cmsgpack.unpack(stored)
  local lane = lane_of(ticket)
  redis.call('HDEL', ROUTER_TICKETS .. router, number)
  redis.call('ZREM', LANE .. lane, string.format('%s %d', router, number))
  if ticket.tried == '' then redis.call('ZINCRBY', LANE_LENGTHS .. ticket.fleet, -1, lane) end
  if redis.call('EXISTS', LANE .. lane) == 0 then
    redis.call('ZREM', LANE_LENGTHS .. ticket.fleet, lane)
    redis.call('ZREM', LANE_TURNS .. ticket.fleet, lane)
  end
  add(nil, 'queued ' .. ticket.fleet, -1)
  return ticket
end

local function forget(router)
  for _, number in ipairs(redis.call('HKEYS', ROUTER_TICKETS .. router)) do dequeue(router, number) end
  drop_share(router)
  redis.call('DEL', ROUTER_INBOX .. router)
  redis.call('ZREM', ROUTERS, router)
end

-- Takes the ticket at one end of a lane, and wakes its router. A router that is not subscribed is dead.
local function take(lane, place)
  local router, number = redis.call('ZRANGE', LANE .. lane, place, place)[1]:match('(%S+) (%S+)')
  listening[router] = listening[router] or redis.call('PUBLISH', ROUTER_WAKEUP .. ':' .. router, '') > 0
  if listening[router] then return dequeue(router, number) end
  forget(router)
end

local function grant(fleet, ticket)
  local replica = choose(fleet, ticket)
  if not replica then return false end
  add(ticket.router, replica.in_flight, 1)
  add(ticket.router, replica.load, ticket.load)
  add(ticket.router, 'running ' .. fleet.id .. ' ' .. ticket.key, 1)
  answer(ticket, replica.id, count(replica.in_flight))
  return true
end

-- The key with the fewest slots goes next; among equals, the one that has waited longest for a turn.
local function next_lane(fleet)
  local best, fewest
  for _, lane in ipairs(redis.call('ZRANGE', LANE_TURNS .. fleet.id, 0, LANES_COMPARED - 1)) do
    local owner, tried = lane:match('(%S+ %S+) (.*)')
    local running = count('running ' .. owner)
    if (not best or running < fewest) and (tried == '' or best_replica(fleet, tried)) then
      best, fewest = lane, running
    end
  end
  return best
end

local function serve(id)
  local fleet = fleet_of(id)
  while count('queued ' .. id) > 0 and best_replica(fleet, '') do
    local lane = next_lane(fleet)
    if not lane then return end
    local ticket = take(lane, 0)
    if ticket then
      grant(fleet, ticket)
      redis.call('ZADD', LANE_TURNS .. id, 'XX', now, lane)
    end
  end
end

-- In a full queue, the last of the longest lane gives way to a key that has fewer waiting.
local function make_room(ticket)
  local longest = redis.call('ZRANGE', LANE_LENGTHS .. ticket.fleet, -1, -1, 'WITHSCORES')
  local own = tonumber(redis.call('ZSCORE', LANE_LENGTHS .. ticket.fleet, lane_of(ticket))) or 0
  if not longest[1] or tonumber(longest[2]) <= own + 1 then return false end
  local displaced = take(longest[1], -1)
  if displaced then answer(displaced, 'displaced', 0) end
  return true
end

local function join(ticket, granting)
  ticket.router, ticket.tried = call.router, ticket.tried or ''
  if ticket.limits then
    local limit, retry_after_s = exceeded_limit(ticket)
    if limit then return answer(ticket, limit, retry_after_s) end
  end
  -- `serve` has run, so no waiting ticket can use a free slot, and this one jumps no queue.
  local fleet = fleet_of(ticket.fleet)
  if not (granting and grant(fleet, ticket)) then
    local full = ticket.new and count('queued ' .. fleet.id) >= fleet.queue_limit
    if full and not make_room(ticket) then return answer(ticket, 'full', 0) end
    enqueue(ticket)
    -- Wake the controller, as wakeups.py does, since the fleet may have scaled to zero.
    if #fleet.replicas == 0 and count('queued ' .. fleet.id) == 1 and redis.call('SET', CONTROLLER_WAKEUP, 1, 'NX', 'EX', 1) then
      redis.call('PUBLISH', CONTROLLER_WAKEUP, '')
    end
  end
  if ticket.limits then
    add(ticket.router, 'open ' .. ticket.key, 1)
    add(ticket.router, 'set-aside ' .. ticket.key, ticket.set_aside)
    if ticket.limits.requests then spend(ticket.key, 1, 0) end
    if ticket.limits.throttle then spend(ticket.key .. ' ' .. ticket.fleet, 1, 0) end
  end
end
