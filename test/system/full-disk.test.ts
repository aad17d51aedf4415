import { execFileSync } from 'node:child_process'
import { rmSync, writeFileSync } from 'node:fs'
import { userInfo } from 'node:os'
import { join } from 'node:path'
import { expect, onTestFailed, onTestFinished, test } from 'vitest'
import { expectRecoveryFromFullDisk } from '../chaos/no-space.ts'
import { Stack } from '../../scripts/harness/stack.ts'

const DISK_BYTES = 16 * 1024 * 1024

function runAsRoot(...command: string[]): void {
  const [executable, ...args] = userInfo().uid === 0 ? command : ['sudo', '--non-interactive', ...command]
  execFileSync(executable, args)
}

function createStackOnSmallDisk(): Stack {
  const stack = new Stack()
  const { uid, gid } = userInfo()
  runAsRoot(
    'mount',
    '-t',
    'tmpfs',
    '-o',
    `size=${DISK_BYTES},mode=0700,uid=${uid},gid=${gid}`,
    'tmpfs',
    stack.home,
  )
  onTestFailed(() => console.error(stack.logs))
  onTestFinished(async () => {
    await Promise.all([stack.daemon.stop(), stack.dsh.stop()])
    runAsRoot('umount', stack.home)
    await stack.close()
  })
  return stack
}

test('when the disk of the daemon and dsh is full, new tasks are rejected, and running tasks finish once space is freed', async () => {
  const stack = await createStackOnSmallDisk().start()
  const fillerPath = join(stack.home, 'filler')
  await expectRecoveryFromFullDisk(stack, {
    fillDisk: () => expect(() => writeFileSync(fillerPath, Buffer.alloc(DISK_BYTES))).toThrow('ENOSPC'),
    freeDisk: () => rmSync(fillerPath),
    expectedResumeCount: 1,
  })
})
