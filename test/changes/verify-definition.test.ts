import { afterAll, expect, test } from 'vitest'
import { Git } from '../../daemon/git-helper/git.ts'
import { findVerifyDefinitionChanges } from '../../daemon/git-helper/verify-definition.ts'
import { createScratchDirectory, removeDirectory, writeFiles } from '../../scripts/harness/system.ts'
import { COMMIT, runShell } from './fixture.ts'

const FILES = {
  Makefile: 'all:\n\tnode app.js\ncheck: unit\nunit:\n\t@sh scripts/outer.sh\n',
  'package.json': '{"scripts": {"test": "node --test a.test.js", "ci": "make check"}}',
  'scripts/outer.sh': '"$(dirname "$0")/inner.sh"\n',
  'scripts/inner.sh': 'true\n',
  'web/package.json': '{"scripts": {"test": "node run.js"}}',
  'web/run.js': '',
  'run.js': '',
  'app.js': '',
  'a.test.js': '',
}
const directory = writeFiles(createScratchDirectory(), FILES)
afterAll(() => removeDirectory(directory))
// Every file but the manifests is edited.
runShell(directory, `${COMMIT}; for f in *.js */*.js */*.sh; do echo >> $f; done; git commit -qam edit`)

test.each([
  ['npm test', []],
  ['node run.js', ['run.js']],
  ['node -r ./run.js app.js', ['app.js', 'run.js']],
  ['npm --prefix web test', ['run.js', 'web/run.js']],
  ['pnpm -r test', ['run.js', 'web/run.js']],
  ['CI=1 timeout 60 bash -euo pipefail scripts/inner.sh', ['scripts/inner.sh']],
  ['npm run ci', ['scripts/inner.sh', 'scripts/outer.sh']],
  ['make', ['app.js']],
  ['grep -q x app.js', []],
])('`%s` is redefined by %j', async (verify, expected) => {
  const change = { before: 'HEAD~^{tree}', after: 'HEAD^{tree}' }
  expect(await findVerifyDefinitionChanges(new Git(directory), change, verify)).toEqual(expected)
})
