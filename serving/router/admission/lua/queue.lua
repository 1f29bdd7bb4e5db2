-- A fleet's one queue. It has a lane for each key, and retries have lanes of their own, so that a request
-- that waits for another replica blocks no others.
-- So do a key's deferred tickets (see patience.py), whose lanes follow all others in the order of turns.
local LANES_COMPARED = 64
local AT_RISK, TOO_LATE = '~1', '~2'
local DEFERRED_TURNS = {[AT_RISK] = 2e10, [TOO_LATE] = 3e10}
-- Added to a key's count of slots, when the next lane is chosen.
local DEFERRED_HANDICAPS = {[AT_RISK] = 2.5, [TOO_LATE] = 1e6}
-- This many tickets that fit on no replica are passed over, each with one replica kept for it.
local MAX_PASSED_OVER = 4
-- A free slot is offered to this many of a lane's next tickets, if the first would lose so many cached tokens.
local OFFERS_PER_REPLICA, MAX_OFFERS, MIN_LOSS_TOKENS = 4, 32, 256
local answers, listening = {}, {[call.router] = true}

local function answer(ticket, outcome, amount, kv_tokens, cached)
  if ticket.router == call.router then
    answers[#answers + 1] = {ticket.number, outcome, amount, kv_tokens, cached}
  else
    redis.call('RPUSH', ROUTER_INBOX .. ticket.router, cmsgpack.pack({ticket.number, outcome, amount, kv_tokens, cached}))
  end
end

local function lane_of(ticket) return ticket.fleet .. ' ' .. ticket.key .. ' ' .. ticket.tried end

local function enqueue(ticket)
  local lane, arrived_at = lane_of(ticket), now - ticket.waited_s
  redis.call('HSET', ROUTER_TICKETS .. ticket.router, ticket.number, cmsgpack.pack(ticket))
  redis.call('ZADD', LANE .. lane, arrived_at, string.format('%s %d', ticket.router, ticket.number))
  if DEFERRED_TURNS[ticket.tried] then
    redis.call('ZADD', LANE_TURNS .. ticket.fleet, DEFERRED_TURNS[ticket.tried] - arrived_at, lane)
  else
    redis.call('ZADD', LANE_TURNS .. ticket.fleet, 'NX', arrived_at, lane)
  end
  -- A retry is never displaced.
  if ticket.tried == '' then redis.call('ZINCRBY', LANE_LENGTHS .. ticket.fleet, 1, lane) end
  add(nil, 'queued ' .. ticket.fleet, 1)
end

local function read_ticket(router, number)
  local stored = redis.call('HGET', ROUTER_TICKETS .. router, number)
  return stored and cmsgpack.unpack(stored)
end

local function dequeue(router, number, ticket)
  ticket = ticket or read_ticket(router, number)
  if not ticket then return end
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

local function move(router, number, tried, waited_s)
  local ticket = dequeue(router, number)
  if not ticket then return end
  ticket.tried, ticket.waited_s = tried, waited_s
  enqueue(ticket)
end

local function forget(router)
  for _, number in ipairs(redis.call('HKEYS', ROUTER_TICKETS .. router)) do dequeue(router, number) end
  drop_share(router)
  redis.call('DEL', ROUTER_INBOX .. router)
  redis.call('ZREM', ROUTERS, router)
end

local function ticket_at(lane, place)
  return redis.call('ZRANGE', LANE .. lane, place, place)[1]:match('(%S+) (%S+)')
end

-- Takes a ticket out of the queue, and wakes its router. A router that is not subscribed is dead.
local function take(router, number, ticket)
  listening[router] = listening[router] or redis.call('PUBLISH', ROUTER_WAKEUP .. ':' .. router, '') > 0
  if listening[router] then return dequeue(router, number, ticket) end
  forget(router)
end

local function grant(fleet, ticket)
  local replica, cached = choose(fleet, ticket)
  if not replica then return false end
  -- Only a router that sends `read_s` can read this part of an answer.
  cached = ticket.read_s and cached
  add(ticket.router, replica.in_flight, 1)
  add(ticket.router, replica.load, ticket.load - (cached or 0))
  add(ticket.router, 'running ' .. fleet.id .. ' ' .. ticket.key, 1)
  local kv_tokens = replica.budget and ticket[replica.size]
  if kv_tokens then add(ticket.router, replica.tokens, kv_tokens) end
  answer(ticket, replica.id, count(replica.in_flight), kv_tokens or cached and 0, cached)
  return true
end

-- The key with the fewest slots goes next; among equals, the one that has waited longest for a turn.
-- Returns a lane, and the place in it of its next ticket that has not been passed over.
local function next_lane(fleet, passed)
  local best, fewest, place
  for _, lane in ipairs(redis.call('ZRANGE', LANE_TURNS .. fleet.id, 0, LANES_COMPARED - 1)) do
    local owner, tried = lane:match('(%S+ %S+) (.*)')
    local handicap, skipped = DEFERRED_HANDICAPS[tried], passed[lane] or 0
    local running = count('running ' .. owner) + (handicap or 0)
    if (not best or running < fewest) and (tried == '' or handicap or best_replica(fleet, {tried = tried}))
      and (skipped == 0 or redis.call('ZCARD', LANE .. lane) > skipped) then
      best, fewest, place = lane, running, handicap and -1 - skipped or skipped
    end
  end
  return best, place
end

-- Gives the replica with the most free tokens nothing else in this call, so that small requests cannot starve a large one.
local function keep_a_replica(fleet)
  local roomiest, most
  for _, replica in ipairs(fleet.replicas) do
    local free = replica.budget and replica.open > 0 and replica.budget - count(replica.tokens)
    if free and (not roomiest or free > most) then roomiest, most = replica, free end
  end
  if roomiest then roomiest.open = 0 end
end

-- In a standing queue one replica has room at a time, and is seldom the one with the first ticket's prefix. So a later
-- ticket that loses less there goes first, until the first has been passed for as long as its cache would save.
local function best_suited(fleet, lane, place, first)
  if not first.read_s or fleet.policy ~= 'least-load' or not (first.tried == '' or DEFERRED_TURNS[first.tried]) then return first end
  local best, least = first, cache_loss(fleet, first)
  if least < MIN_LOSS_TOKENS or now - (first.passed_at or now) > first.read_s * least / first.prefixes[1][2] then return first end
  local offers, newest_first = math.min(MAX_OFFERS, OFFERS_PER_REPLICA * #fleet.replicas), place < 0
  local from = newest_first and -place or place + 1
  for _, member in ipairs(redis.call(newest_first and 'ZREVRANGE' or 'ZRANGE', LANE .. lane, from, from + offers - 2)) do
    local ticket = read_ticket(member:match('(%S+) (%S+)'))
    local loss = cache_loss(fleet, ticket)
    if loss and loss <= least - MIN_LOSS_TOKENS then best, least = ticket, loss end
    if least < MIN_LOSS_TOKENS then break end
  end
  if best ~= first and not first.passed_at then
    first.passed_at = now
    redis.call('HSET', ROUTER_TICKETS .. first.router, first.number, cmsgpack.pack(first))
  end
  return best
end

local function serve(id)
  local fleet = fleet_of(id)
  local passed, passed_count = {}, 0
  while count('queued ' .. id) > 0 and best_replica(fleet, ANY_TICKET) do
    local lane, place = next_lane(fleet, passed)
    if not lane then return end
    local ticket = read_ticket(ticket_at(lane, place))
    if fleet.has_budgets and not best_replica(fleet, ticket) then
      passed[lane], passed_count = (passed[lane] or 0) + 1, passed_count + 1
      if passed_count > MAX_PASSED_OVER then
        for _, replica in ipairs(fleet.replicas) do replica.open = 0 end
      end
      keep_a_replica(fleet)
    else
      ticket = best_suited(fleet, lane, place, ticket)
      if take(ticket.router, ticket.number, ticket) then
        grant(fleet, ticket)
        if not DEFERRED_TURNS[ticket.tried] then redis.call('ZADD', LANE_TURNS .. id, 'XX', now, lane) end
      else
        -- A dead router's tickets are gone, so the places have changed.
        passed = {}
      end
    end
  end
end

-- Returns the lane whose ticket gives way in a full queue: its oldest if it is deferred, or else its newest.
-- Another key's gives way only if that key has more waiting.
local function lane_to_shorten(ticket)
  local own, own_deferred = 0, nil
  for _, tried in ipairs({'', AT_RISK, TOO_LATE}) do
    local lane = ticket.fleet .. ' ' .. ticket.key .. ' ' .. tried
    local length = redis.call('ZCARD', LANE .. lane)
    own, own_deferred = own + length, tried ~= '' and length > 0 and lane or own_deferred
  end
  local last = redis.call('ZRANGE', LANE_TURNS .. ticket.fleet, -1, -1)[1]
  if last and DEFERRED_TURNS[last:match('%S*$')] and redis.call('ZCARD', LANE .. last) > own then return last, 0 end
  local longest = redis.call('ZRANGE', LANE_LENGTHS .. ticket.fleet, -1, -1, 'WITHSCORES')
  if longest[1] and tonumber(longest[2]) > own + 1 then return longest[1], -1 end
  return own_deferred, 0
end

local function make_room(ticket)
  local lane, place = lane_to_shorten(ticket)
  if not lane then return false end
  local displaced = take(ticket_at(lane, place))
  if displaced then answer(displaced, 'displaced', 0) end
  return true
end

local function join(ticket, granting)
  ticket.router, ticket.tried = call.router, ticket.tried or ''
  if ticket.limits then
    local limit, retry_after_s = exceeded_limit(ticket)
    if limit then return answer(ticket, limit, retry_after_s) end
  end
  -- `serve` has run, so no waiting ticket can use a slot that is still open, and this one jumps no queue.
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
