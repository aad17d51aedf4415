import { randomBytes } from 'node:crypto'
import { readdirSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { bash, hold, say } from '../../scripts/harness/steps.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { readText, submitTask, waitForResult } from '../support/tasks.ts'
import { runCommands } from './support.ts'

const stack = useStack()
const { call, callError, model } = stack

async function downloadFile(taskId: string, path: string, limit?: number) {
  const pages = []
  for (let offset = 0; offset !== undefined; offset = pages.at(-1).nextOffset)
    pages.push(await call('task_file', { taskId, path, offset, limit }))
  return {
    bytes: Buffer.concat(pages.map(({ content, encoding }) => Buffer.from(content, encoding))),
    encodings: pages.map(({ encoding }) => encoding),
  }
}

describe('files', () => {
  test('text and binary files reach the agent, and return in pages with their exact bytes', async () => {
    const [binary, text] = [randomBytes(30_000), `\ufeffa${'项😀\r\n'.repeat(3000)}`]
    const cwd = stack.createDirectory({ 'same.txt': 'same' })
    const files = [
      {
        path: 'in/data.bin',
        content: binary.toString('base64').replace(/.{76}/g, '$&\n'),
        encoding: 'Base64',
      },
      { path: join(cwd, '说明 1.txt'), content: text, encoding: 'UTF-8' },
      { path: './empty', content: '' },
      { path: 'same.txt', content: 'same' },
    ]
    const { taskId, task, evidence } = await runCommands(
      stack,
      { cwd, files },
      'cp in/data.bin out.bin; cp 说明* out.txt',
    )
    expect(evidence.files.map(({ path }) => path)).toEqual(['out.bin', 'out.txt'])
    expect(model.requestsFor(task)[0].text).toContain('in/data.bin\n说明 1.txt\nempty')
    expect(readdirSync(join(cwd, 'in'))).toEqual(['data.bin'])
    expect(await downloadFile(taskId, 'out.bin')).toEqual({
      bytes: binary,
      encodings: Array(3).fill('base64'),
    })
    expect(await downloadFile(taskId, 'out.txt')).toEqual({
      bytes: Buffer.from(text),
      encodings: Array(3).fill('utf8'),
    })
    expect((await downloadFile(taskId, 'in/data.bin', 20_000)).bytes).toEqual(binary)
    expect(await call('task_file', { taskId, path: 'empty' })).toEqual({
      content: '',
      encoding: 'utf8',
      totalBytes: 0,
    })
  })

  test('an existing file, a directory or a symlink blocks all files, and the agent does not start', async () => {
    const cwd = stack.createDirectory({ taken: 'mine', 'directory/a': '' })
    const otherDirectory = stack.createDirectory()
    symlinkSync(otherDirectory, join(cwd, 'link'))
    symlinkSync(join(otherDirectory, 'target'), join(cwd, 'dangling'))
    const files = ['free', 'taken', 'taken-2/a', 'directory', 'link/a', 'dangling'].map((path) => ({
      path,
      content: 'new!',
    }))
    const result = await runCommands(stack, { cwd, files }, 'true')
    expect(result).toMatchObject({ status: 'error', errorCode: 'conflict' })
    expect(result.error).toContain('blocks taken, directory, link/a, dangling.')
    expect(model.requestsFor(result.task)).toEqual([])
    expect(readdirSync(cwd)).toEqual(['dangling', 'directory', 'link', 'taken'])
    expect([readText(cwd, 'taken'), readdirSync(otherDirectory)]).toEqual(['mine', []])
  })

  test.each([
    [['../a'], 'is outside'],
    [[join(stack.base, 'a')], 'is outside'],
    [['.GIT/hooks/pre-commit'], 'git directory'],
    [['src/'], 'names a directory'],
    [['a', './a'], 'given twice'],
    [['a', 'a/b'], 'below the path of another entry'],
    [['sub/.dsh-sidecar.yml'], 'project file'],
    [['invalid.bin'], 'not base64'],
  ])('the paths %j are rejected at submission', async (paths, expectedText) => {
    const files = paths.map((path) => ({
      path,
      content: path === 'invalid.bin' ? 'a?b=' : '',
      encoding: 'base64',
    }))
    expect(
      await callError('task_inbox', { task: 'Hello', cwd: stack.createDirectory(), files }),
    ).toMatchObject({
      errorCode: 'invalid_input',
      error: expect.stringContaining(expectedText),
    })
  })

  test('a read-only token cannot write files', async () => {
    const client = await stack.connect(await stack.createToken(undefined, '--max-sandbox', 'read-only'))
    const args = { task: 'Hello', cwd: stack.createDirectory(), files: [{ path: 'a', content: '' }] }
    expect((await client.callError('task_inbox', args)).errorCode).toBe('forbidden')
  })

  test("a restart of the daemon does not undo or reject the agent's edit of a file", async () => {
    const [cwd, barrier] = [stack.createDirectory(), hold()]
    const task = model.task(bash('echo edited > a; rm b'), barrier, say('Done.'))
    const files = ['a', 'b'].map((path) => ({ path, content: 'sent' }))
    const taskId = await submitTask(stack, { task, cwd, files })
    await barrier.reached
    await stack.restartDaemon('SIGKILL')
    barrier.release()
    expect((await waitForResult(stack, taskId)).status).toBe('done')
    expect([readText(cwd, 'a'), readText(cwd, 'b')]).toEqual(['edited\n', undefined])
  })

  test('in a clone, the files are applied with the work, and are guarded like existing ones', async () => {
    const cwd = stack.createRepository({ a: '' })
    const files = [{ path: 'test/check.sh', content: 'test -e result\n' }]
    const args = { cwd, files, isolate: true, verify: 'sh test/check.sh', verifyRetries: 0, autoApply: true }
    const tamperCommand = 'echo true > test/check.sh'
    const [blocked, warned] = await Promise.all([
      runCommands(stack, { ...args, protectedPaths: ['test'] }, tamperCommand),
      runCommands(stack, args, tamperCommand),
    ])
    expect(blocked.evidence.verify.problem).toContain('test/check.sh')
    expect(warned.changesState).toBe('pending')
    expect(warned.evidence.warnings).toContain('Changed what the verify command runs: test/check.sh.')
    expect(readText(cwd, 'test/check.sh')).toBeUndefined()

    const applied = await runCommands(stack, { ...args, protectedPaths: ['test'] }, 'touch result')
    expect(applied).toMatchObject({ status: 'done', changesState: 'applied', evidence: { warnings: [] } })
    expect(readText(cwd, 'test/check.sh')).toBe('test -e result\n')
  })
})

describe('task_file', () => {
  const readContent = async (taskId, path) => (await call('task_file', { taskId, path })).content

  test('returns the version that the task left, or says that it has none', async () => {
    const cwd = stack.createRepository({
      '.gitignore': 'dist',
      edited: '1',
      unchanged: '1',
      deleted: '1',
      'src/a': '',
    })
    writeFiles(stack.root, { 'other.txt': 'other' })
    const command =
      'printf 2 > edited; rm deleted; mkdir dist; printf 2 | tee dist/a > dist/b; ln -s ../other.txt link; ln -s ../.. dist/up; mkfifo dist/fifo'
    const { taskId } = await runCommands(stack, { cwd }, command)
    await runCommands(stack, { cwd }, 'printf 3 | tee edited unchanged dist/b later')
    for (const [path, expectedContent] of Object.entries({ edited: '2', unchanged: '1', 'dist/a': '2' }))
      expect(await readContent(taskId, path)).toBe(expectedContent)
    const expectedCodes = {
      'dist/b': 'conflict',
      later: 'conflict',
      deleted: 'not_found',
      'dist/fifo': 'not_found',
      src: 'invalid_input',
      link: 'invalid_input',
      'dist/up/other.txt': 'invalid_input',
      '../other.txt': 'invalid_input',
      '.git/config': 'invalid_input',
    }
    for (const [path, errorCode] of Object.entries(expectedCodes))
      expect({ path, ...(await callError('task_file', { taskId, path })) }).toMatchObject({ path, errorCode })
    expect((await callError('task_file', { taskId, path: 'edited', offset: 2 })).error).toContain(
      'past the end',
    )
  })

  test('reads a clone, and its changed files after a discard', async () => {
    const cwd = join(stack.createRepository({ 'sub/a': 'old' }), 'sub')
    const { taskId } = await runCommands(stack, { cwd, isolate: true }, 'printf new > b')
    expect([await readContent(taskId, 'a'), await readContent(taskId, join(cwd, 'b'))]).toEqual([
      'old',
      'new',
    ])
    await call('task_discard', { taskId })
    expect(await readContent(taskId, 'b')).toBe('new')
  })
})

test('the CLI sends files with run --file, and prints one with file', async () => {
  const [cwd, source] = [stack.createDirectory(), join(writeFiles(stack.base, { 'a.txt': 'one\n' }), 'a.txt')]
  const task = model.task(bash('cat a.txt docs/b.txt > out'), say('Done.'))
  const { stdout } = await stack.cli(
    'run',
    task,
    '-C',
    cwd,
    '--file',
    source,
    '--file',
    `docs/b.txt=${source}`,
    '--json',
  )
  expect(await stack.cli('file', JSON.parse(stdout).taskId, 'out')).toMatchObject({
    code: 0,
    stdout: 'one\none\n',
  })
})
