import { useEffect, useId, useMemo, useState } from 'react'
import type { ViewType } from 'react-diff-view'
import type { Problem } from '../../../shared/panel.ts'
import { Button, ErrorMessage, LineCounts, Section } from '../components.tsx'
import { useDaemon } from '../daemon-client.ts'
import { useDraft } from '../drafts.ts'
import { useMessages } from '../i18n/index.ts'
import { FileDiff } from './file-diff.tsx'
import { parseFiles, type DiffFile } from './parse.ts'

/** Beyond each multiple of this size, the user must ask for more. */
const BATCH_CHARS = 4_000_000
/** Above this count, the browser skips the layout of lines that are out of view. */
const LONG_DIFF_LINES = 1000
const VIEW_TYPES: ViewType[] = ['unified', 'split']

interface LoadedDiff {
  diff: string
  /** Undefined when the diff is complete. */
  nextOffset?: number
  problem?: Problem
}

/** Loads the pages of a task's diff. After an error, it continues when the daemon's state next changes. */
function useDiff(taskId: string) {
  const { callDaemon, counters } = useDaemon()
  const [loaded, setLoaded] = useState<LoadedDiff>({ diff: '', nextOffset: 0 })
  const [maxChars, setMaxChars] = useState(BATCH_CHARS)
  const { diff, nextOffset, problem } = loaded
  const isLoading = nextOffset !== undefined && diff.length < maxChars
  const retryTrigger = problem && counters
  useEffect(() => {
    if (!isLoading) return
    const abortController = new AbortController()
    void callDaemon('diff', { taskId, offset: nextOffset }, abortController.signal).then((reply) => {
      if (abortController.signal.aborted) return
      setLoaded((last) =>
        'value' in reply ? { ...reply.value, diff: last.diff + reply.value.diff } : { ...last, ...reply },
      )
    })
    return () => abortController.abort()
  }, [callDaemon, taskId, isLoading, nextOffset, retryTrigger])

  const [shownDiff, setShownDiff] = useState<string>()
  if (!isLoading && shownDiff !== diff) setShownDiff(diff)
  return {
    files: useMemo(() => (shownDiff === undefined ? undefined : parseFiles(shownDiff)), [shownDiff]),
    problem,
    loadMore: nextOffset === undefined ? undefined : () => setMaxChars(diff.length + BATCH_CHARS),
  }
}

/** With `isCompact`, it has neither the file list nor the choice of layout. */
export function DiffView({ taskId, isCompact = false }: { taskId: string; isCompact?: boolean }) {
  const { diff: messages } = useMessages()
  const idPrefix = useId()
  const [viewType, setViewType] = useDraft<ViewType>('diff-layout', 'unified')
  const { files, problem, loadMore } = useDiff(taskId)
  if (!files)
    return problem ? <ErrorMessage problem={problem} /> : <p className="sc-empty">{messages.loading}</p>
  if (files.length === 0) return <p className="sc-empty">{messages.noFiles}</p>

  const sumLines = (side: 'added' | 'removed') => files.reduce((sum, file) => sum + file[side], 0)
  const isLong = sumLines('added') + sumLines('removed') > LONG_DIFF_LINES
  const moreButton = loadMore && <Button onClick={loadMore}>{messages.loadMore}</Button>
  const fileDiffs = (
    <div className={isLong ? 'sc-stack sc-long-diff' : 'sc-stack'}>
      {files.map((file, index) => (
        <FileDiff
          key={index}
          id={`${idPrefix}${index}`}
          file={file}
          viewType={isCompact ? 'unified' : viewType}
        />
      ))}
      <ErrorMessage problem={problem} />
      {moreButton}
    </div>
  )
  if (isCompact) return fileDiffs
  const toolbar = (
    <>
      <LineCounts added={sumLines('added')} removed={sumLines('removed')} />
      <span className="sc-row sc-end">
        {VIEW_TYPES.map((type) => (
          <Button key={type} aria-pressed={type === viewType} onClick={() => setViewType(type)}>
            {messages.layout[type]}
          </Button>
        ))}
      </span>
    </>
  )
  return (
    <Section title={messages.title(files.length)} aside={toolbar}>
      {loadMore && <p className="sc-notice sc-warning">{messages.incomplete}</p>}
      <div className="sc-diff">
        <FileList files={files} idPrefix={idPrefix} />
        {fileDiffs}
      </div>
    </Section>
  )
}

function showFile(elementId: string): void {
  const details = document.getElementById(elementId) as HTMLDetailsElement
  details.open = true
  details.scrollIntoView()
  details.querySelector('summary')?.focus({ preventScroll: true })
}

function FileList({ files, idPrefix }: { files: DiffFile[]; idPrefix: string }) {
  const { diff: messages } = useMessages()
  const [search, setSearch] = useState('')
  const isMatch = ({ path }: DiffFile) => path.toLowerCase().includes(search.trim().toLowerCase())
  return (
    <nav className="sc-file-list" aria-label={messages.fileList}>
      <input
        type="search"
        aria-label={messages.findFile}
        placeholder={messages.findFile}
        value={search}
        onChange={({ target }) => setSearch(target.value)}
      />
      <ul>
        {files.map((file, index) => (
          <li key={index} hidden={!isMatch(file)}>
            <button type="button" onClick={() => showFile(`${idPrefix}${index}`)}>
              <span className="sc-grow">{file.path}</span>
              {!file.isBinary && <LineCounts {...file} />}
            </button>
          </li>
        ))}
      </ul>
    </nav>
  )
}
