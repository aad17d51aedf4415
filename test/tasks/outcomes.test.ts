import { expect, test } from 'vitest'
import { getTurnFailure } from '../../daemon/tasks/outcomes.ts'

test.each([
  [{ kind: 'blocked' }, 'rejected its step'],
  [{ kind: 'aborted', code: 'user' }, 'aborted in dsh (user)'],
  [{ kind: 'unheard-of', code: 'X1', message: 'Why' }, 'ended with "unheard-of" (X1): Why'],
])('a turn that ends with %j fails with that reason, regardless of its text', (ending, expectedError) => {
  expect(getTurnFailure({ ending, text: 'All done.' })).toEqual({
    status: 'error',
    errorCode: 'turn_failed',
    error: expect.stringContaining(expectedError),
  })
})
