import { globSync, mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { bash, hold, say } from '../../scripts/harness/model.ts'
import { useStack } from '../support/fixtures.ts'
import { submitTask, waitForResult } from '../support/tasks.ts'

const LARGE_OUTPUT_COMMAND = 'yes 0123456789 | head -c 50000000'

describe.each([
  ['namespace', ['workspace-write', 'danger-full-access']],
  ['dsh', ['workspace-write']],
])('with sandboxBackend %s', (sandboxBackend, modes) => {
  const stack = useStack({ config: { sandboxBackend }, tokenFlags: ['--max-sandbox', 'danger-full-access'] })
  const temporaryDirectory = join(stack.base, 'tmp')
  mkdirSync(temporaryDirectory)
  stack.dsh.options.env = { TMPDIR: temporaryDirectory }
  const listSpillFiles = () =>
    globSync(['tmp/dsh-*/**/*.{log,txt}', 'home/sandboxes/**/spill/**/*.{log,txt}'], { cwd: stack.base })

  test.each(modes)(
    'under %s, the spill files of the agent and of verify are deleted with the task',
    async (sandbox) => {
      const barrier = hold()
      const task = stack.model.task(bash(LARGE_OUTPUT_COMMAND), barrier, say('Done.'))
      const cwd = stack.createDirectory()
      const taskId = await submitTask(stack, { cwd, task, sandbox, verify: LARGE_OUTPUT_COMMAND })
      await barrier.reached
      expect(listSpillFiles()).toContainEqual(expect.stringMatching(/stdout\.log$/))
      barrier.release()
      expect((await waitForResult(stack, taskId)).status).toBe('done')
      await expect.poll(listSpillFiles).toEqual([])
    },
  )
})
