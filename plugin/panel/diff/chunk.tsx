import { memo, startTransition, useEffect, useMemo, useRef, useState } from 'react'
import {
  computeNewLineNumber,
  computeOldLineNumber,
  Diff,
  isInsert,
  isNormal,
  type ChangeData,
  type HunkData,
  type RenderGutter,
  type ViewType,
} from 'react-diff-view'
import { tokenizeHunk } from './highlight.ts'

const LINE_HEIGHT_PX = 20

interface ChunkProps {
  changes: ChangeData[]
  language: string | undefined
  viewType: ViewType
}

/** Lines of a hunk. They are plain text, which the browser can search, until they are about to be visible. */
export const Chunk = memo(function Chunk(props: ChunkProps) {
  const element = useRef<HTMLDivElement>(null)
  const [isRendered, setRendered] = useState(false)
  useEffect(() => {
    if (isRendered || !element.current) return
    const observer = new IntersectionObserver(
      (entries) =>
        entries.some(({ isIntersecting }) => isIntersecting) && startTransition(() => setRendered(true)),
      { rootMargin: '100% 0px' },
    )
    observer.observe(element.current)
    return () => observer.disconnect()
  }, [isRendered])
  const { changes } = props
  return (
    <div
      ref={element}
      className="sc-chunk"
      style={{ containIntrinsicHeight: `auto ${changes.length * LINE_HEIGHT_PX}px` }}
    >
      {isRendered ? (
        <ChunkTable {...props} />
      ) : (
        <pre>{changes.map(({ content }) => `${content}\n`).join('')}</pre>
      )}
    </div>
  )
})

/** Numbers the lines from 1, because the library tokenizes an empty line for each line before the first. */
function rebaseChanges(changes: ChangeData[]) {
  const findOffset = (getLineNumber: (change: ChangeData) => number) =>
    (changes.map(getLineNumber).find((lineNumber) => lineNumber > 0) ?? 1) - 1
  const offsets = { old: findOffset(computeOldLineNumber), new: findOffset(computeNewLineNumber) }
  const rebasedChanges = changes.map((change) =>
    isNormal(change)
      ? {
          ...change,
          oldLineNumber: change.oldLineNumber - offsets.old,
          newLineNumber: change.newLineNumber - offsets.new,
        }
      : { ...change, lineNumber: change.lineNumber - offsets[isInsert(change) ? 'new' : 'old'] },
  )
  const hunk: HunkData = {
    content: '',
    oldStart: 1,
    newStart: 1,
    oldLines: 0,
    newLines: 0,
    changes: rebasedChanges,
  }
  return { hunk, offsets }
}

function ChunkTable({ changes, language, viewType }: ChunkProps) {
  const { hunk, offsets } = useMemo(() => rebaseChanges(changes), [changes])
  const tokens = useMemo(() => tokenizeHunk(hunk, language), [hunk, language])
  const renderGutter: RenderGutter = ({ change, side }) => {
    const lineNumber = (side === 'old' ? computeOldLineNumber : computeNewLineNumber)(change)
    return lineNumber > 0 && lineNumber + offsets[side]
  }
  return (
    <Diff diffType="modify" viewType={viewType} hunks={[hunk]} tokens={tokens} renderGutter={renderGutter} />
  )
}
