import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { PACKAGE_DIR } from '../daemon/utils/package.ts'
import { buildReferencePages } from './docs/reference.ts'

for (const [path, text] of Object.entries(await buildReferencePages())) {
  writeFileSync(join(PACKAGE_DIR, path), text)
  console.log(`Wrote ${path}`)
}
