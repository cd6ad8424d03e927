"""The Lua scripts by which tickets, and RQ's lists with them, change atomically. `tickets.py` says what each is for.

They use three kinds of hash: the tickets and the claims, both by ticket, and each queue's waiting tickets, by job.
"""

PRELUDE = """
local tickets, claims, waiting, rq = KEYS[1], KEYS[2], KEYS[3], ARGV[1]

local function stored(id)
  local text = id and redis.call('HGET', tickets, id)
  return text and cjson.decode(text)
end

local function is_waiting(ticket)
  return redis.call('HGET', waiting .. ticket.queue, ticket.job) == ticket.id
end

local function has_outcome(ticket)
  local claim = redis.call('HGET', claims, ticket.id)
  return claim == '0' or claim == '-1'
end

-- `queued` or `started`, or false once the job has its outcome, was cancelled, has expired or was enqueued anew.
local function status_of(ticket)
  if not ticket then return false end
  local status, enqueued_at = unpack(redis.call('HMGET', ticket.job_key, 'status', 'enqueued_at'))
  enqueued_at = enqueued_at or ''
  if not status or status == 'canceled' or has_outcome(ticket) then return false end
  if enqueued_at > ticket.enqueued_at then return false end
  if enqueued_at < ticket.enqueued_at then return 'queued' end -- An earlier run of this id overwrote the hash.
  if is_waiting(ticket) then return 'queued' end -- RQ runs what is in the list, whatever its status.
  return (status == 'queued' or (status == 'started' and redis.call('HGET', claims, ticket.id))) and status
end

-- 1 if the job is nearer the front of its list, -1 if nearer the back, and nil if it isn't in it.
-- Searching from both ends costs only as much as the job is far from the nearer one.
local function end_near(ticket)
  local reach = 4
  repeat
    reach = reach * 4
    for rank = 1, -1, -2 do
      if redis.call('LPOS', ticket.queue_key, ticket.job, 'RANK', rank, 'MAXLEN', reach) then return rank end
    end
  until 2 * reach >= redis.call('LLEN', ticket.queue_key)
end

local function remove_from_list(ticket)
  local from = end_near(ticket)
  return from and redis.call('LREM', ticket.queue_key, from, ticket.job)
end

local function drop(ticket)
  if is_waiting(ticket) then
    if has_outcome(ticket) then remove_from_list(ticket) end -- Its lost attempt recorded one just as it was put back.
    redis.call('HDEL', waiting .. ticket.queue, ticket.job)
  end
  redis.call('HDEL', tickets, ticket.id)
  redis.call('HDEL', claims, ticket.id)
end

-- Take an open ticket's job out of its list, if it waits there. If someone else has, drop the ticket and return false.
local function take_out(ticket)
  if not is_waiting(ticket) then return true end
  if remove_from_list(ticket) then return redis.call('HDEL', waiting .. ticket.queue, ticket.job) end
  drop(ticket)
  return false
end

-- A job has one waiting ticket at most. If it is in the list twice, it gets the second when the first is claimed.
local function set_waiting(ticket)
  local earlier = stored(redis.call('HGET', waiting .. ticket.queue, ticket.job))
  if earlier then drop(earlier) end
  redis.call('HSET', waiting .. ticket.queue, ticket.job, ticket.id)
end

-- Whether a job has a waiting ticket, and wasn't enqueued anew since.
local function has_ticket(queue, job)
  local ticket = stored(redis.call('HGET', waiting .. queue, job))
  return ticket and (redis.call('HGET', ticket.job_key, 'enqueued_at') or '') <= ticket.enqueued_at
end

-- Left in place, a lost attempt's execution would expire, and RQ would then fail the job as abandoned.
local function forget_executions(ticket)
  local executions = rq .. ':executions:' .. ticket.job
  for _, id in ipairs(redis.call('ZRANGE', executions, 0, -1)) do
    redis.call('ZREM', ticket.started_key, ticket.job .. ':' .. id)
    redis.call('DEL', rq .. ':execution:' .. ticket.job .. ':' .. id)
  end
  redis.call('DEL', executions)
end
"""

COUNT_UNTICKETED = """
for at = 3, #ARGV do
  if has_ticket(ARGV[2], ARGV[at]) then return at - 3 end
end
return #ARGV - 2
"""

ISSUE = """
local function issue(text)
  local ticket = cjson.decode(text)
  local status, enqueued_at = unpack(redis.call('HMGET', ticket.job_key, 'status', 'enqueued_at'))
  if not status or status == 'canceled' then
    remove_from_list(ticket) -- It has expired or must not run, and nobody else would take it out.
    return 0
  end
  if (enqueued_at or '') ~= ticket.enqueued_at or has_ticket(ticket.queue, ticket.job) then return 0 end
  if status ~= 'queued' and not end_near(ticket) then return 0 end -- It has begun since the list was read.
  redis.call('HSET', tickets, ticket.id, text)
  set_waiting(ticket)
  return 1
end

local issued = {}
for at = 2, #ARGV do table.insert(issued, issue(ARGV[at])) end
return issued
"""

# A full Redis lets a script finish once it has made a write. The first here is LREM, which is allowed even then, so a
# job never leaves its list without being claimed.
CLAIM = """
local ticket, grant = stored(ARGV[2]), ARGV[3]
if not ticket then return {'withdrawn'} end
local earlier = redis.call('HGET', claims, ticket.id)
if earlier and tonumber(earlier) > tonumber(grant) then return {'superseded'} end
if earlier == '-1' then return {'superseded'} end
-- cohortq 0.1 ended every claim with 0, so the status has to agree.
if earlier == '0' and redis.call('HGET', ticket.job_key, 'status') ~= 'failed' then return {'finished'} end
if earlier == '0' then return {'superseded'} end
if not status_of(ticket) then return {'withdrawn'} end
if redis.call('EXISTS', ARGV[4]) == 1 then return {'suspended'} end
if not take_out(ticket) then return {'withdrawn'} end
if earlier then forget_executions(ticket) end
redis.call('HSET', claims, ticket.id, grant)
redis.call('HSET', ticket.job_key, 'status', 'started', 'enqueued_at', ticket.enqueued_at)
return {'claimed', ticket.job, redis.call('HGETALL', ticket.job_key)}
"""

PUT_BACK = """
local seq = ARGV[2]
for at = 3, #ARGV do
  local ticket, claim = stored(ARGV[at]), redis.call('HGET', claims, ARGV[at])
  if status_of(ticket) and not is_waiting(ticket) and (not claim or tonumber(claim) < tonumber(seq)) then
    redis.call('LPUSH', ticket.queue_key, ticket.job)
    set_waiting(ticket)
    if claim then
      forget_executions(ticket)
      redis.call('HSET', claims, ticket.id, seq)
      redis.call('HSET', ticket.job_key, 'status', 'queued')
    end
  end
end
"""

TAKE_OUT = """
local ticket = stored(ARGV[2])
local status = status_of(ticket)
return status and take_out(ticket) and status
"""

STATUSES = """
local statuses = {}
for at = 2, #ARGV do
  local ticket, claimed = stored(ARGV[at]), redis.call('HEXISTS', claims, ARGV[at]) == 1
  local was_put_back = ticket and is_waiting(ticket) and not has_outcome(ticket)
  table.insert(statuses, status_of(ticket) or (claimed and not was_put_back and 'settled' or 'withdrawn'))
end
return statuses
"""

WITHDRAW = """
local withdrawn = {}
for at = 2, #ARGV do
  local ticket = stored(ARGV[at])
  if ticket and is_waiting(ticket) then
    drop(ticket)
    table.insert(withdrawn, ticket.id)
  end
end
return withdrawn
"""

DROP = """
for at = 2, #ARGV do
  local ticket = stored(ARGV[at])
  if ticket then drop(ticket) else redis.call('HDEL', claims, ARGV[at]) end
end
"""
