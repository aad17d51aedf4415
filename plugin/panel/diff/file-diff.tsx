import { Fragment, memo, useMemo } from 'react'
import type { ViewType } from 'react-diff-view'
import { LineCounts } from '../components.tsx'
import { useMessages } from '../i18n/index.ts'
import { Chunk } from './chunk.tsx'
import { findLanguage } from './highlight.ts'
import { groupChanges, interleaveChanges, type DiffFile } from './parse.ts'

/** The number of lines that are highlighted and rendered at once. */
const CHUNK_LINE_COUNT = 50

function splitIntoChunks<Item>(items: Item[]): Item[][] {
  return Array.from({ length: Math.ceil(items.length / CHUNK_LINE_COUNT) }, (_, index) =>
    items.slice(index * CHUNK_LINE_COUNT, (index + 1) * CHUNK_LINE_COUNT),
  )
}

export const FileDiff = memo(function FileDiff(props: { id: string; file: DiffFile; viewType: ViewType }) {
  const { diff: messages } = useMessages()
  const { file } = props
  const { path, from, status, mode, isBinary, missingNewline } = file
  const viewType = status === 'added' || status === 'deleted' ? 'unified' : props.viewType
  const language = useMemo(() => findLanguage(path), [path])
  const hunks = useMemo(
    () =>
      file.hunks.map(({ header, changes }) => ({
        header,
        chunks: splitIntoChunks(
          viewType === 'split' ? groupChanges(changes).flatMap(interleaveChanges) : changes,
        ),
      })),
    [file, viewType],
  )
  return (
    <details id={props.id} className="sc-file" open>
      <summary>
        <code className="sc-grow">{from === undefined ? path : `${from} → ${path}`}</code>
        {mode && <span className="sc-tag">{messages.mode(mode)}</span>}
        {status !== 'modified' && <span className="sc-tag">{messages.status[status]}</span>}
        {!isBinary && <LineCounts {...file} />}
      </summary>
      {isBinary && <p className="sc-hunk">{messages.binary}</p>}
      {hunks.map(({ header, chunks }) => (
        <Fragment key={header}>
          <p className="sc-hunk">{header}</p>
          {chunks.map((changes, index) => (
            <Chunk key={index} changes={changes} language={language} viewType={viewType} />
          ))}
        </Fragment>
      ))}
      {missingNewline && <p className="sc-hunk">{messages.missingNewline[missingNewline]}</p>}
    </details>
  )
})
