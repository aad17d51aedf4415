import { execFileSync } from 'node:child_process'
import { bash } from '../../harness/model.ts'
import { git } from '../../harness/system.ts'
import { range, runSequentially } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Comparison } from '../support/report.ts'
import { startSidecar } from '../support/servers.ts'

const FILES = { list: range(100).join('\n') }

/** Edits at distances of one to four lines. Adjacent ones conflict. */
const EDITS = [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 30, 31, 32, 40, 43, 46, 50, 54].map(
  (line) => `sed -i ${line}s/$/x/ list`,
)

export async function benchmarkMerge(model: ModelThread): Promise<Comparison[]> {
  await using sidecar = await startSidecar(model)
  const { stack, probe } = sidecar
  const [cwd, gitDirectory] = [stack.createRepository(FILES), stack.createRepository(FILES)]
  const results = await runSequentially(EDITS.length, async (index) =>
    probe.runTask({ cwd, isolate: true, task: await model.task(bash(EDITS[index] ?? '')) }),
  )
  let conflictCount = 0
  for (const { taskId } of results)
    await probe.callTool('task_apply', { taskId }).catch(() => conflictCount++)

  for (const [index, edit] of EDITS.entries()) {
    git(gitDirectory, 'checkout', '--quiet', '-b', `edit-${index}`, 'main')
    execFileSync('sh', ['-c', edit], { cwd: gitDirectory })
    git(gitDirectory, 'commit', '--quiet', '--all', '--message=Edit')
  }
  git(gitDirectory, 'checkout', '--quiet', 'main')
  const gitConflicts = EDITS.filter((_, index) => {
    try {
      git(gitDirectory, 'merge', '--no-edit', `edit-${index}`)
      return false
    } catch {
      git(gitDirectory, 'merge', '--abort')
      return true
    }
  })
  return [
    {
      name: `Conflicts among ${EDITS.length} parallel edits of one file, against \`git merge\``,
      unit: '',
      sidecar: [conflictCount],
      baseline: [gitConflicts.length],
      target: { text: 'no more', isMet: () => conflictCount <= gitConflicts.length },
    },
  ]
}
