import { execFileSync } from 'node:child_process'
import { createRequire } from 'node:module'

// Uses Node's loader, because vitest's global setup runner lacks `import.meta.resolve`.
const require = createRequire(import.meta.url)
const {
  installDsh,
}: typeof import('../../daemon/runtime/install.ts') = require('../../daemon/runtime/install.ts')

export async function setup() {
  execFileSync(process.execPath, [require.resolve('../../scripts/build.ts')], { stdio: 'inherit' })
  await installDsh({ onInstall: (directory) => console.error(`Installing dsh into ${directory}`) })
}
