// The deletions and moves of `apply_patch`, which the pinned dsh lacks. Callbacks stand in for dsh's operations.
import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test, vi } from 'vitest'
import { Sandbox } from '../../plugin/sandbox/sandbox.ts'
import { SandboxedFiles } from '../../plugin/sandbox/sandboxed-files.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { createTestDirectory } from '../support/fixtures.ts'

function createFiles() {
  const base = createTestDirectory()
  const work = writeFiles(join(base, 'work'), { old: 'text' })
  const readOnly = writeFiles(join(base, 'read-only'), { file: 'text' })
  const mounts = [
    { kind: 'write', source: work, target: work },
    { kind: 'read', source: readOnly, target: readOnly },
  ]
  const stateDirectory = join(base, 'state')
  const sandbox = new Sandbox({
    policy: { mounts, protectedGitRoots: [work] },
    mode: 'workspace-write',
    stateDirectory,
    spillDirectory: join(stateDirectory, 'spill'),
  })
  const files = new SandboxedFiles(sandbox, { stat: async () => ({ version: 'published' }) })
  const modify = (paths: string[], operation) =>
    files.modify(
      paths.map((path) => files.resolve(join(base, path))),
      operation,
    )
  return { work, modify }
}

test('a move publishes the destination, deletes the source, and reports the published version', async () => {
  const { work, modify } = createFiles()
  const result = await modify(['work/new', 'work/old'], async ([destination, source]) => {
    writeFileSync(destination.targetKey, readFileSync(source.targetKey))
    rmSync(source.targetKey)
    return { destination: { version: 'staged' } }
  })
  expect(result).toEqual({ destination: { version: 'published' } })
  expect([readdirSync(work), readFileSync(join(work, 'new'), 'utf8')]).toEqual([['new'], 'text'])
})

test('a failed operation changes nothing', async () => {
  const { work, modify } = createFiles()
  const operation = async ([source]) => {
    rmSync(source.targetKey)
    throw new Error('Failed.')
  }
  await expect(modify(['work/old'], operation)).rejects.toThrow('Failed.')
  expect(readdirSync(work)).toEqual(['old'])
})

test.each(['read-only/file', 'outside', 'work/.git/config'])('a move from %s is denied', async (source) => {
  const operation = vi.fn()
  expect(await createFiles().modify(['work/new', source], operation)).toBeUndefined()
  expect(operation).not.toHaveBeenCalled()
})
