import { expect, test } from 'vitest'
import { CircuitBreaker } from '../../daemon/tasks/circuit-breaker.ts'
import { getOutageKind } from '../../shared/model-requests.ts'

const WINDOW_MS = 6 * 3_600_000

/** Simulates a provider whose requests always fail, for `durationMs`. Returns the times of the events. */
function simulateFailures(breaker, failure, taskIds, durationMs, startTime = 0) {
  const events = { retries: [], admissions: [], expiries: [] }
  const failureCounts = new Map()
  const failRequest = (taskId, failedAt) => {
    const failureCount = (failureCounts.get(taskId) ?? 0) + 1
    failureCounts.set(taskId, failureCount)
    breaker.addHold({
      ...failure,
      id: `${taskId}-${failureCount}`,
      taskId,
      failedAt,
      failureCount,
      heldSince: 0,
    })
  }
  for (const taskId of taskIds) failRequest(taskId, startTime)
  for (let now = startTime; now <= durationMs;) {
    const { retried, expired, wakeAt } = breaker.advance(now, WINDOW_MS)
    if (breaker.outage && breaker.admitsTask) {
      breaker.recordAdmission(now)
      events.admissions.push(now)
    }
    events.expiries.push(...expired.map(() => now))
    for (const { taskId } of retried) {
      events.retries.push(now)
      failRequest(taskId, now)
    }
    if (retried.length === 0) now = wakeAt
  }
  return events
}

const listIntervals = (times) => times.map((time, index) => time - (times[index - 1] ?? 0))

test.each([
  [{ kind: 'unavailable' }, [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 60_000, 60_000]],
  [{ kind: 'rate_limit', retryAfterMs: 90_000 }, [90_000, 90_000]],
  [{ kind: 'quota', retryAfterMs: 90_000 }, [500, 1000, 2000, 4000, 8000, 16_000, 20_000, 20_000]],
])(
  '%j is probed by one request at a time, and admits a queued task every five minutes',
  (failure, expectedIntervals) => {
    const { retries, admissions } = simulateFailures(new CircuitBreaker(), failure, ['a', 'b', 'c'], 590_000)
    expect(listIntervals(retries).slice(0, expectedIntervals.length)).toEqual(expectedIntervals)
    expect(admissions).toHaveLength(1)
    expect(admissions[0]).toBeGreaterThanOrEqual(300_000)
  },
)

test('requests expire after a last attempt at the end of the window', () => {
  const { expiries, retries } = simulateFailures(
    new CircuitBreaker(),
    { kind: 'auth' },
    ['a', 'b'],
    WINDOW_MS,
  )
  expect(retries.slice(-2)).toEqual([WINDOW_MS, WINDOW_MS])
  expect(expiries).toEqual([WINDOW_MS, WINDOW_MS])
})

test('a server error that only one task has does not block the queue for good', () => {
  const breaker = new CircuitBreaker()
  expect(simulateFailures(breaker, { kind: 'unavailable' }, ['a'], 70_000).admissions).toEqual([63_500])
  breaker.recordSuccess(70_000)
  const { retries } = simulateFailures(breaker, { kind: 'unavailable' }, [], 900_000, 70_000)
  expect(breaker.outage).toBeUndefined()
  expect(listIntervals(retries).at(-1)).toBe(60_000)
})

test('a response to a request from before the outage does not close the breaker', () => {
  const breaker = new CircuitBreaker()
  breaker.addHold({ id: '1', taskId: 'a', kind: 'quota', failedAt: 100, heldSince: 100, failureCount: 1 })
  breaker.recordSuccess(99)
  expect(breaker.admitsTask).toBe(false)
  breaker.recordSuccess(101)
  expect(breaker.admitsTask).toBe(true)
})

test.each([
  [{ code: 'QUOTA', status: 429 }, 'quota'],
  [{ code: 'PI_AI_ERROR', message: '402 Payment Required' }, 'quota'],
  [{ code: 'SERVER', message: '422 max_tokens must be at most 512' }, undefined],
  [{ code: 'CONTEXT_WINDOW_EXCEEDED', status: 400 }, undefined],
  [{ code: 'INVALID_REQUEST', message: '503: {"type":"invalid_request_error"}' }, 'unavailable'],
  [{ code: 'AUTH', message: 'OpenAI API error (400): 401 is too many' }, undefined],
  [{ code: 'PI_AI_ERROR', message: '408 status code (no body)' }, 'unavailable'],
  [{ code: 'CONTENT_FILTER' }, undefined],
  [{ code: 'TIMEOUT' }, 'unavailable'],
])('the failure %j is an outage of the kind %s', (failure, expected) => {
  expect(getOutageKind(failure)).toBe(expected)
})

test('an old response that is reported again does not shorten the backoff', () => {
  const breaker = new CircuitBreaker()
  breaker.recordSuccess(50)
  breaker.addHold({ id: '1', taskId: 'a', kind: 'rate_limit', failedAt: 100, heldSince: 0, failureCount: 5 })
  breaker.recordSuccess(50)
  expect(breaker.advance(101, WINDOW_MS)).toMatchObject({ retried: [], wakeAt: 8100 })
})
